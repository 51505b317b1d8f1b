//! Split TCP between real hosts.

use crate::support::*;
use crate::tunnels::*;
use netslice_lab::{Line, Process, Signal, Sites, WAIT_TIMEOUT, transfer, wait_until};
use rustix::net::sockopt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

fn split_lab() -> io::Result<(Lab, [Process; 2])> {
    let lab = Lab::new(Sites::cabled(2)?)?;
    lab.configure(PORTS, 0, "split_tcp = true")?;
    lab.join([2, 1]).map(|gateways| (lab, gateways))
}

fn await_connections(lab: &Lab, count: usize) -> io::Result<()> {
    let has = |side| {
        lab.folder
            .run(&format!("ctl -i side{side} connections"))
            .is_ok_and(|it| it.stdout.trim() == count.to_string())
    };
    wait_until(&format!("{count} connections"), || has(0) && has(1))
}

fn rest(mut end: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    end.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.kind())
}

#[test]
fn addresses_half_close_and_a_server_that_speaks_first_carry_over() -> Test {
    needs_root!("ip");
    let (lab, gateways) = split_lab()?;
    let Line { a, b, .. } = &lab.sites.line;
    for (from, to, address) in [(a, b, Line::FAR[0]), (a, b, Line::FAR[1]), (b, a, Line::B[0])] {
        let (mut client, mut server) = transfer::connect(from, to, address)?;
        assert_eq!(server.peer_addr()?, client.local_addr()?);
        await_connections(&lab, 1)?;
        transfer::tcp(&server, &client, 20)?;
        client.write_all(b"question")?;
        client.shutdown(Shutdown::Write)?;
        assert_eq!(rest(&server), Ok(b"question".into()));
        transfer::tcp(&server, &client, 8 << 20)?;
        server.write_all(b"answer")?;
        drop(server);
        assert_eq!(rest(&client), Ok(b"answer".into()));
        await_connections(&lab, 0)?;
    }
    gateways.into_iter().try_for_each(|gateway| stop(gateway).map(drop))?;
    Ok(())
}

#[test]
fn refusals_silence_and_resets_carry_over() -> Test {
    needs_root!("ip", "nft");
    let (lab, _gateways) = split_lab()?;
    let Line { a, b, .. } = &lab.sites.line;
    b.output("nft add table inet it")?;
    b.output("nft add chain inet it rules { type filter hook input priority 0 ; }")?;
    b.output("nft add rule inet it rules tcp dport 2 drop")?;
    b.output("nft add rule inet it rules tcp dport 3 reject with icmpx type host-unreachable")?;
    for address in Line::FAR {
        for (port, wait, expected) in [
            (1, WAIT_TIMEOUT, ErrorKind::ConnectionRefused),
            (2, Duration::from_millis(300), ErrorKind::TimedOut),
            (3, WAIT_TIMEOUT, ErrorKind::HostUnreachable),
        ] {
            let outcome = a.run(|| TcpStream::connect_timeout(&(address, port).into(), wait));
            assert_eq!(outcome.unwrap_err().kind(), expected, "{address} {port}");
        }
        let (mut client, mut server) = transfer::connect(a, b, address)?;
        sockopt::set_socket_linger(&server, Some(Duration::ZERO))?;
        server.write_all(b"last words")?;
        drop(server);
        let mut words = [0; 10];
        client.read_exact(&mut words)?;
        assert_eq!((&words, rest(&client)), (b"last words", Err(ErrorKind::ConnectionReset)));
    }
    Ok(())
}

#[test]
fn a_stalled_reader_stops_its_writer_and_nobody_else() -> Test {
    needs_root!("ip");
    let (lab, gateways) = split_lab()?;
    let (mut client, server) =
        transfer::connect(&lab.sites.line.a, &lab.sites.line.b, Line::FAR[0])?;
    let resident = || gateways.each_ref().map(|gateway| gateway.status("RssAnon").unwrap());
    let before = resident();
    let mut written = 0;
    client.set_write_timeout(Some(Duration::from_secs(1)))?;
    while let Ok(len) = client.write(&[7; 1 << 16]) {
        written += len;
        // The buffers of three receivers, at their largest.
        assert!(written < 200 << 20);
    }
    assert!(resident().iter().zip(before).all(|(now, before)| *now < before + 4096));
    lab.transfer(1 << 20)?;
    drop(client);
    assert!(rest(&server) == Ok(vec![7; written]));
    Ok(())
}

#[test]
fn the_table_is_empty_after_10000_connections() -> Test {
    needs_root!("ip");
    let (lab, gateways) = split_lab()?;
    let descriptors = || {
        gateways
            .each_ref()
            .map(|it| std::fs::read_dir(format!("/proc/{}/fd", it.id())).unwrap().count())
    };
    let before = descriptors();
    let converse = || {
        let listener = lab.sites.line.b.run(|| TcpListener::bind((Line::FAR[0], 0)))?;
        let talk = |number: u32| {
            let client = TcpStream::connect_timeout(&listener.local_addr()?, WAIT_TIMEOUT)?;
            let mut ends = [client, listener.accept()?.0];
            ends.rotate_left(number as usize % 2);
            let [mut first, second] = ends;
            second.set_read_timeout(Some(WAIT_TIMEOUT))?;
            first.write_all(&number.to_be_bytes())?;
            drop(first);
            assert_eq!(rest(&second), Ok(number.to_be_bytes().into()));
            sockopt::set_socket_linger(
                &second,
                number.is_multiple_of(5).then_some(Duration::ZERO),
            )?;
            Ok(())
        };
        lab.sites.line.a.run(|| (0..1250).try_for_each(talk))
    };
    std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(converse)).into_iter().try_for_each(|it| it.join().unwrap())
    })?;
    await_connections(&lab, 0)?;
    // `ctl` takes a few.
    let are_closed = || descriptors().iter().zip(before).all(|(now, before)| *now <= before + 4);
    wait_until("the descriptors", are_closed)
        .map_err(|_| format!("{before:?} became {:?}", descriptors()))?;
    Ok(())
}

#[test]
fn after_a_restart_even_an_end_that_only_listens_is_reset() -> Test {
    needs_root!("ip");
    let (lab, mut gateways) = split_lab()?;
    for (side, signal, family) in [(0, Signal::KILL, 0), (1, Signal::TERM, 1)] {
        let (mut client, server) =
            transfer::connect(&lab.sites.line.a, &lab.sites.line.b, Line::FAR[family])?;
        transfer::tcp(&client, &server, 1000)?;
        gateways[side].signal(signal)?;
        wait_until("its end", || gateways[side].has_ended())?;
        gateways[side] = lab.start(side, 1)?;
        lab.await_tunnel()?;
        client.write_all(b"more")?;
        assert_eq!([rest(&client), rest(&server)], [const { Err(ErrorKind::ConnectionReset) }; 2]);
        await_connections(&lab, 0)?;
    }
    Ok(())
}

#[test]
fn answers_go_to_the_lan_although_a_wider_tunnel_would_take_them() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    lab.configure(PORTS, 0, "split_tcp = true")?;
    let wide = "[[tunnel]]\nremote = '198.18.1.9'\nlocal_nets = '198.18.0.0/15'\nremote_nets = '0.0.0.0/0'\n\
        encryption = 'none'\nsplit_tcp = true\n";
    lab.write(0, &(std::fs::read_to_string(lab.folder.path("0.toml"))? + wide))?;
    let _gateways = lab.join([1, 1])?;
    Ok(lab.transfer(100_000)?)
}
