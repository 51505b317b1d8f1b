//! What a router tells `ctl` and the metrics.

use super::{Forwarder, Interface, Target};
use crate::common::listing::Listing;
use netslice::{Context, Error, Needs, Result, Status};
use serde::Serialize;
use std::fmt;
use std::net::IpAddr;

#[derive(Serialize)]
struct TableSize {
    routes: usize,
    table_bytes: usize,
    reloads: usize,
    last_error: Option<String>,
}

impl fmt::Display for TableSize {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TableSize { routes, table_bytes, reloads, last_error } = self;
        write!(out, "{routes} routes, {} MiB of tables, {reloads} reloads", table_bytes >> 20)?;
        last_error.iter().try_for_each(|error| write!(out, "\nlast error: {error}"))
    }
}

#[derive(Serialize)]
struct NextHop {
    via: Option<IpAddr>,
    dev: String,
    weight: u16,
}

#[derive(Serialize)]
struct Route {
    /// `unicast`, `none`, or the name of another [`Target`].
    kind: String,
    next_hops: Vec<NextHop>,
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for NextHop { via, dev, weight } in &self.next_hops {
            via.iter().try_for_each(|gateway| write!(out, "via {gateway} "))?;
            writeln!(out, "dev {dev} weight {weight}")?;
        }
        match self.kind.as_str() {
            "unicast" => Ok(()),
            "none" => out.write_str("no route"),
            other => out.write_str(other),
        }
    }
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Neighbour {
    dev: String,
    address: IpAddr,
    lladdr: String,
}

impl fmt::Display for Neighbour {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} dev {} lladdr {}", self.address, self.dev, self.lladdr)
    }
}

fn port_name(interfaces: &[Interface], port: usize) -> String {
    interfaces.get(port).map_or(port.to_string(), |one| one.name.clone())
}

impl Forwarder {
    /// Registers the commands that [`command`](Self::command) answers.
    pub fn with_commands(needs: Needs) -> Needs {
        needs
            .shared_command("routes", "count the routes")
            .shared_command("route ADDRESS", "show where packets to an address go")
            .shared_command("neighbours", "list the neighbours that are known")
    }

    /// Answers `routes`, `route ADDRESS` and `neighbours`.
    pub fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match *words {
            ["routes"] => {
                let report = self.shared.report().clone();
                cx.answer(&TableSize {
                    routes: report.routes,
                    table_bytes: report.bytes,
                    reloads: report.reloads,
                    last_error: report.last_error.map(|error| error.to_string()),
                })
            }
            ["route", address] => {
                let address = address
                    .parse()
                    .map_err(|_| Error::new(format!("`{address}`"), "that is not an address"))?;
                cx.answer(&self.route_to(address))
            }
            ["neighbours"] => cx.answer(&Listing::new("neighbours", self.neighbours())),
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn route_to(&mut self, address: IpAddr) -> Route {
        let number = self.fib.lookup(address);
        let (kind, ways) = match self.fib.target(number).cloned() {
            None => ("none".into(), Vec::new()),
            Some(Target::Via(ways)) => ("unicast".into(), ways),
            Some(other) => (format!("{other:?}").to_lowercase(), Vec::new()),
        };
        let interfaces = self.interfaces();
        let next_hops = ways.iter().map(|way| NextHop {
            via: way.gateway,
            dev: port_name(interfaces, way.port),
            weight: way.weight,
        });
        Route { kind, next_hops: next_hops.collect() }
    }

    fn neighbours(&mut self) -> Vec<Neighbour> {
        let snapshot = self.fib.snapshot.current();
        let mut all = Vec::new();
        for (&(port, address), neighbour) in &snapshot.neighbours {
            let dev = port_name(&snapshot.interfaces, port);
            all.push(Neighbour { dev, address, lladdr: neighbour.mac.to_string() });
        }
        all.sort();
        all
    }

    /// Call it in [`Stage::status`](netslice::Stage::status).
    pub fn status(&mut self, status: &mut Status) {
        if let Some(reason) = self.gate.reason() {
            status.failed(format!("forwarding has stopped: {reason}"));
        }
        let report = self.shared.report().clone();
        if let Some(error) = &report.kernel_error {
            status.degraded(format!("the routes are not all the kernel's: {error}"));
        }
        if let Some(error) = &report.file_error {
            status.degraded(format!("the routes are not those of their file: {error}"));
        }
        report.redundant_ports.iter().for_each(|&port| status.redundant(port));
        status.gauge("routes", "Routes in the table.", &[], report.routes as f64);
        let neighbours = self.fib.snapshot.current().neighbours.len();
        status.gauge("neighbours", "Neighbours that are known.", &[], neighbours as f64);
    }
}
