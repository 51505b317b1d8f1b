//! Restarting the NAT, and changing its forwards, between real hosts.

use crate::site::Site;
use crate::support::*;
use crate::translation::{NATS, line};
use netslice_lab::{Line, Namespace, Process, WAIT_TIMEOUT, transfer, wait_until};
use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

/// Connects from `client`, and returns the connection or the refusal.
pub fn dial(client: &Namespace, address: &str) -> io::Result<TcpStream> {
    let stream =
        client.run(|| TcpStream::connect_timeout(&address.parse().unwrap(), WAIT_TIMEOUT))?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).map(|()| stream)
}

pub fn is_refused(client: &Namespace, address: &str) -> bool {
    dial(client, address).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Waits until the host's stack has made an answer that would end a connection.
fn await_refusal(host: &Namespace, group: &str, counter: &str) -> io::Result<()> {
    wait_until(counter, || snmp(host, group, counter).is_ok_and(|count| count > 0))
}

#[test]
fn connections_survive_a_restart_though_their_peers_send_meanwhile() -> Test {
    needs_root!("ip", "nft");
    for (nat, shares_address) in NATS.into_iter().zip([true, true, false]) {
        let site = Site::new();
        let line = line()?;
        let arguments = format!("{nat} --slices 2");
        let nat = site.start_in(&line.middle, &arguments)?;
        let mut connections = Vec::new();
        for address in Line::FAR {
            connections.push(transfer::connect(&line.a, &line.b, address)?);
        }
        let datagrams = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        let [near, far] = &datagrams;
        near.send(b"x")?;
        far.connect(far.recv_from(&mut [0])?.1)?;
        stop(nat)?;

        far.send(b"lost")?;
        for (_, server) in &mut connections {
            server.write_all(b"meanwhile")?;
        }
        if shares_address {
            await_refusal(&line.middle, "Tcp", "OutRsts")?;
            await_refusal(&line.middle, "Udp", "NoPorts")?;
            assert_has(&line.middle.output("nft list ruleset")?, "198.19.0.1 expires 4m");
        }

        let nat = site.start_in(&line.middle, &arguments)?;
        assert_eq!(line.middle.output("nft list tables")?, "");
        for (client, server) in &mut connections {
            let mut text = [0; 9];
            client.read_exact(&mut text)?;
            assert_eq!(&text, b"meanwhile");
            transfer::tcp(client, server, 1 << 20)?;
        }
        // This fails if an ICMP error has reached the socket.
        far.send(b"after")?;
        let mut text = [0; 5];
        while &text != b"after" {
            near.recv(&mut text)?;
        }
        stop(nat)?;
    }
    Ok(())
}

#[test]
fn without_a_state_file_a_stop_leaves_nothing_and_connections_are_reset() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = line()?;
    let nat = site.start_in(&line.middle, &format!("{} --no-state-file", NATS[0]))?;
    let (_client, mut server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    stop(nat)?;
    server.write_all(b"meanwhile")?;
    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(line.middle.output("nft list ruleset")?, "");
    let mut files = fs::read_dir(site.path(""))?.flatten();
    assert!(!files.any(|file| file.file_name().display().to_string().ends_with("sessions")));
    Ok(())
}

#[test]
fn the_host_serves_a_forwarded_port_itself_while_the_nat_is_stopped() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = line()?;
    stop(site.start_in(&line.middle, &format!("{} --forward tcp:22=198.18.0.3", NATS[0]))?)?;
    let own = line.middle.run(|| TcpListener::bind("198.19.0.1:22"))?;
    let client = dial(&line.b, "198.19.0.1:22")?;
    transfer::tcp(&own.accept()?.0, &client, 1 << 16)?;
    assert!(is_refused(&line.b, "198.19.0.1:23"));
    Ok(())
}

#[test]
fn a_state_file_that_cannot_be_used_is_explained() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = line()?;
    let spawn = |more: &str| {
        let arguments = format!("{} --duration 60s --state-file $state {more}", NATS[0]);
        site.spawn(line.middle.command(NETSLICE), &arguments)
    };
    let nat = spawn("")?.ready()?;
    let _connection = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    nat.stop()?.success()?;
    let whole = fs::read(site.path("state"))?;
    let later = b"netslice NAT sessions, version 2\n";
    for (bytes, more, expected) in [
        (&whole[..], "", "took up 1 sessions"),
        (&whole, "--address 198.19.0.100", "no longer uses, such as 198.19.0.1:6"),
        (&whole[..whole.len() - 1], "", "it is damaged, so the NAT starts without sessions"),
        (later, "", "a later version of netslice wrote it"),
    ] {
        fs::write(site.path("state"), bytes)?;
        assert_has(&spawn(more)?.ready().and_then(Process::stop)?.success()?.stderr, expected);
    }
    fs::write(site.path("state"), "something else")?;
    for more in ["", "--check"] {
        assert_has(&refusal(spawn(more)?.wait()?), "it is not a state file of the NAT");
    }
    Ok(())
}

#[test]
fn a_forward_from_ctl_takes_its_port_from_the_host_and_gives_it_back() -> Test {
    needs_root!("ip");
    for nat in &NATS[..2] {
        let site = Site::new();
        let line = line()?;
        let nat = site.start_in(&line.middle, &format!("{nat} --slices 2"))?;
        let server = line.a.run(|| TcpListener::bind("198.18.0.3:8002"))?;
        assert!(is_refused(&line.b, "198.19.0.1:7002"));

        site.run("ctl forward add tcp:7001-7003=198.18.0.3:8001-8003")?.success()?;
        for client in [&line.b, &line.a] {
            let client = dial(client, "198.19.0.1:7002")?;
            transfer::tcp(&server.accept()?.0, &client, 1 << 20)?;
        }
        // The host answers for the ports on either side of the range.
        let resets = snmp(&line.middle, "Tcp", "OutRsts")?;
        assert!([7000, 7004].iter().all(|port| is_refused(&line.b, &format!("198.19.0.1:{port}"))));
        assert_eq!(snmp(&line.middle, "Tcp", "OutRsts")?, resets + 2);

        let ephemeral = site.run("ctl forward add udp:40000-40009=198.18.0.3")?;
        assert_has(&refusal(ephemeral), "ip_local_reserved_ports");
        let listed = site.run("ctl forwards --json")?.json()?;
        let expected = serde_json::json!(["tcp:7001-7003=198.18.0.3:8001-8003"]);
        assert_eq!(listed["answers"][0]["forwards"], expected);

        site.run("ctl forward delete tcp:7001-7003")?.success()?;
        assert!(is_refused(&line.b, "198.19.0.1:7002"));
        stop(nat)?;
    }
    Ok(())
}
