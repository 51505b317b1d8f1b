//! A stateful load balancer, as a stage type of one's own in a graph's file.
//!
//! It sits between clients and servers that all have the service's address and answer directly. A
//! new connection goes to the next server, and stays there while servers and replicas come and go.
//!
//!     cargo run --release --example balancer -- examples/balancer.toml
//!     netslice ctl server add 02:00:00:00:00:13
//!     netslice ctl map balancer --replicas 4

use netslice::graph::Registry;
use netslice::wire::{FlowKey, Mac, header::Ethernet};
use netslice::{Batch, Buckets, Context, Error, FlowTable, Frame, Needs, Offloads, Replication};
use netslice::{Result, Stage, Table, TableReader, Time};
use std::net::IpAddr;
use std::time::Duration;

const CLIENTS: usize = 0;
const MAX_CONNECTIONS: usize = 200_000;
const IDLE: Duration = Duration::from_secs(300);

struct Balancer {
    service: IpAddr,
    /// Shared by all replicas.
    /// All replicas share the list of servers, and each has a reader of its own for it.
    servers: Table<Vec<Mac>>,
    reader: TableReader<Vec<Mac>>,
    turn: usize,
    connections: FlowTable<FlowKey, Mac>,
}

impl Balancer {
    fn new(service: IpAddr, servers: &Table<Vec<Mac>>) -> Self {
        let connections = FlowTable::new(MAX_CONNECTIONS, IDLE);
        Balancer {
            service,
            servers: servers.clone(),
            reader: servers.reader(),
            turn: 0,
            connections,
        }
    }

    fn steer(&mut self, frame: &mut Frame, now: Time) -> Result<(), &'static str> {
        let flow = frame.packet().ok().map(|packet| packet.flow());
        let Some(flow) = flow.filter(|flow| flow.destination().ip() == self.service) else {
            return Ok(());
        };
        let server = match self.connections.get(frame.bucket(), &flow, now) {
            Some(server) => *server,
            None => {
                let servers = self.reader.current();
                self.turn = (self.turn + 1).checked_rem(servers.len()).ok_or("no_server")?;
                let next = || servers[self.turn];
                *self
                    .connections
                    .get_or_insert(frame.bucket(), flow, now, next)
                    .ok_or("table_full")?
            }
        };
        Ethernet::view_mut(frame).ok_or("too_short")?.set_destination(server);
        Ok(())
    }
}

impl Stage for Balancer {
    fn needs(&self) -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .replication(Replication::ByFlow(Frame::flow_hash))
            .shared_command("server add MAC", "give new connections to this server too")
            .shared_command("server drain MAC", "give it no more; those that it has stay")
            .command("connections", "list each connection and its server")
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.connections)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for mut frame in batch.drain() {
            let verdict =
                if cx.input() == CLIENTS { self.steer(&mut frame, cx.now()) } else { Ok(()) };
            match verdict {
                Ok(()) => cx.send(cx.opposite(), frame),
                Err(reason) => cx.discard(frame, reason),
            }
        }
        self.timer(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        cx.wake_at(self.connections.expire(cx.now(), |_, _| {}));
    }

    fn command(&mut self, words: &[&str], _: &mut Context) -> Result<String> {
        match *words {
            ["server", verb @ ("add" | "drain"), mac] => {
                let mac: Mac = mac.parse().map_err(|error| Error::new(mac, error))?;
                let mut servers = self.reader.current().clone();
                servers.retain(|&server| server != mac);
                if verb == "add" {
                    servers.push(mac);
                }
                let answer = format!("{} servers", servers.len());
                self.servers.publish(servers);
                Ok(answer)
            }
            ["connections"] => {
                let line = |(flow, server): (&FlowKey, _)| format!("{} {server}\n", flow.source());
                Ok(self.connections.iter().map(line).collect())
            }
            _ => {
                Err(Error::new(words.join(" "), "no such command")
                    .fix("see `netslice ctl commands`"))
            }
        }
    }
}

fn registry() -> Registry {
    netslice_apps::registry().stage("balancer", |settings| {
        let service = settings.require("service")?;
        let servers = Table::new(settings.list("servers")?);
        Ok(move |_replica| Balancer::new(service, &servers))
    })
}

fn main() -> std::process::ExitCode {
    netslice::cli::graph_main(&registry())
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::graph::Mapping;
    use netslice::wire::Builder;
    use netslice::{Harness, Options};

    /// A request of the client with this number to the service in `balancer.toml`.
    fn request(client: u16) -> Vec<u8> {
        let [high, low] = client.to_be_bytes();
        Builder::udp(([198, 18, high, low], 1024).into(), ([198, 19, 0, 1], 9).into()).build()
    }

    #[test]
    fn connections_keep_their_servers_when_servers_and_replicas_change() -> Result<()> {
        let graph = registry().parse("balancer.toml".as_ref(), include_str!("balancer.toml"))?;
        let mut harness = Harness::for_graph(graph, &Options::default(), &[])?;
        let clients = harness.port("clients");
        let servers = harness.port("servers");
        let requests: Vec<_> = (0..500).map(request).collect();

        harness.push_batch(clients, &requests);
        let mut before = harness.take(servers);
        let sent_to = |mac_ending| before.iter().filter(|frame| frame[5] == mac_ending).count();
        assert_eq!([0x11, 0x12].map(sent_to), [250, 250]);

        harness.remap("balancer", Mapping::new().replicas(3))?;
        assert_eq!(harness.command(&["server", "drain", "02:00:00:00:00:11"])?, "1 servers");
        harness.push_batch(clients, &requests);
        let mut after = harness.take(servers);
        before.sort();
        after.sort();
        assert_eq!(after, before);
        let replicas = harness.replicas::<Balancer>("balancer");
        assert!(replicas.iter().all(|replica| replica.connections.len() > 100));

        harness.push(clients, &request(500));
        assert_eq!(harness.take(servers)[0][5], 0x12);
        assert!(harness.command(&["server", "add", "nonsense"]).is_err());
        Ok(())
    }
}
