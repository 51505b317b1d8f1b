//! What a router tells `ctl` and the metrics.

use super::Forwarder;
use crate::common::MAX_LISTED;
use crate::common::firewall::tracker::seconds;
use crate::common::listing::Listing;
use crate::common::offload::as_sent;
use crate::common::routing::{Interface, Target};
use netslice::wire::{FlowKey, Prefix};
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
        if let Some(error) = last_error {
            write!(out, "\nlast error: {error}")?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct NextHopLine {
    via: Option<IpAddr>,
    dev: String,
    weight: u16,
}

#[derive(Serialize)]
struct RouteAnswer {
    /// `unicast`, `none`, or the name of another [`Target`].
    kind: String,
    next_hops: Vec<NextHopLine>,
}

impl fmt::Display for RouteAnswer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for NextHopLine { via, dev, weight } in &self.next_hops {
            if let Some(gateway) = via {
                write!(out, "via {gateway} ")?;
            }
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
struct NeighbourLine {
    dev: String,
    address: IpAddr,
    lladdr: String,
}

impl fmt::Display for NeighbourLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} dev {} lladdr {}", self.address, self.dev, self.lladdr)
    }
}

fn port_name(interfaces: &[Interface], port: usize) -> String {
    interfaces.get(port).map_or(port.to_string(), |one| one.name.clone())
}

#[derive(serde::Serialize)]
struct Forgotten {
    forgotten: usize,
}

impl std::fmt::Display for Forgotten {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "connections ended: {}", self.forgotten)
    }
}

impl Forwarder {
    /// Registers the commands that [`command`](Self::command) answers.
    pub fn with_commands(needs: Needs) -> Needs {
        Self::with_firewall_commands(needs)
            .shared_command("routes", "count the routes")
            .shared_command("route ADDRESS", "show where packets to an address go")
            .shared_command("neighbours", "list the neighbours that are known")
    }

    pub(crate) fn with_firewall_commands(needs: Needs) -> Needs {
        needs
            .shared_command("rules [CHAIN]", "list the host's firewall rules with their counters")
            .shared_command(
                "forget ADDRESS",
                "end the firewall's connections of a host or a prefix",
            )
    }

    /// Answers `routes`, `route ADDRESS`, `neighbours`, `rules` and `forget`.
    pub fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match *words {
            ["routes"] => {
                let report = self.routes.report().clone();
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
            ["rules"] => self.list_rules(None, cx),
            ["rules", chain] => self.list_rules(Some(chain), cx),
            ["forget", hosts] => self.forget(hosts, cx),
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn list_rules(&mut self, chain: Option<&str>, cx: &mut Context) -> Result<String> {
        let rules = &self.enforcer.policy.current().firewall.rules;
        let wanted = || rules.iter().filter(|line| chain.is_none_or(|chain| line.chain == chain));
        match (chain, wanted().count()) {
            (Some(chain), 0) => Err(Error::new(
                format!("`{chain}`"),
                "no forwarded packet meets a rule of such a chain",
            )
            .fix("list all chains with `netslice ctl rules`")),
            (None, count) if count > MAX_LISTED => {
                let cause =
                    format!("there are {count}, and up to {MAX_LISTED} are listed at a time");
                Err(Error::new("the rules", cause).fix("name a chain"))
            }
            _ => cx.answer(&Listing::new(
                "rules",
                wanted().take(MAX_LISTED).map(|line| rules.counted(line)),
            )),
        }
    }

    fn forget(&mut self, hosts: &str, cx: &mut Context) -> Result<String> {
        let hosts: Prefix = hosts
            .parse()
            .map_err(|_| Error::new(format!("`{hosts}`"), "that is not an address or a prefix"))?;
        let is_chosen = |flow: &FlowKey| {
            hosts.contains(flow.source().ip()) || hosts.contains(flow.destination().ip())
        };
        let tracker = self.enforcer.policy.current().tracker.as_deref();
        let forgotten = tracker.map_or(0, |it| it.forget_all(seconds(cx.now()), is_chosen));
        if let Some(flows) = cx.offloaded_flows() {
            flows.take_back_if(|flow, action| {
                is_chosen(&flow.key()) || is_chosen(&as_sent(flow, action).key())
            });
        }
        cx.answer(&Forgotten { forgotten })
    }

    fn route_to(&mut self, address: IpAddr) -> RouteAnswer {
        let number = self.fib.lookup(address);
        let (kind, hops) = match self.fib.target(number).cloned() {
            None => ("none".into(), Vec::new()),
            Some(Target::Via(hops)) => ("unicast".into(), hops),
            Some(other) => (format!("{other:?}").to_lowercase(), Vec::new()),
        };
        let interfaces = self.interfaces();
        let next_hops = hops.iter().map(|hop| NextHopLine {
            via: hop.gateway,
            dev: port_name(interfaces, hop.port),
            weight: hop.weight,
        });
        RouteAnswer { kind, next_hops: next_hops.collect() }
    }

    fn neighbours(&mut self) -> Vec<NeighbourLine> {
        let snapshot = self.fib.snapshot.current();
        let mut all = Vec::new();
        for (&(port, address), neighbour) in &snapshot.neighbours {
            let dev = port_name(&snapshot.interfaces, port);
            all.push(NeighbourLine { dev, address, lladdr: neighbour.mac.to_string() });
        }
        all.sort();
        all
    }

    /// Call it in [`Stage::status`](netslice::Stage::status).
    pub fn status(&mut self, status: &mut Status) {
        match self.forwarding.obstacle() {
            Some(obstacle) if obstacle.kernel_forwards => status.degraded(obstacle),
            Some(obstacle) => status.failed(obstacle),
            None => {}
        }
        let policy = self.enforcer.policy.current();
        if let Some((_, rule)) = self.enforcer.executor.stranded {
            let rule = rule.and_then(|number| policy.firewall.rules.with_number(number));
            let cause = rule.map_or("a policy rule".into(), |line| format!("`{}`", line.name()));
            status.degraded(format!(
                "packets are dropped, since {cause} needs the kernel, which cannot take them"
            ));
        }
        if let Some(tracker) = &policy.tracker {
            status.gauge(
                "firewall_connections",
                "Connections that the firewall tracks.",
                &[],
                tracker.len() as f64,
            );
        }
        let report = self.routes.report().clone();
        if let Some(error) = &report.kernel_error {
            status.degraded(format!("the routes are not all the kernel's: {error}"));
        }
        if let Some(error) = &report.file_error {
            status.degraded(format!("the routes are not those of their file: {error}"));
        }
        for &port in &report.redundant_ports {
            status.redundant(port);
        }
        status.gauge("routes", "Routes in the table.", &[], report.routes as f64);
        let neighbours = self.fib.snapshot.current().neighbours.len();
        status.gauge("neighbours", "Neighbours that are known.", &[], neighbours as f64);
    }
}
