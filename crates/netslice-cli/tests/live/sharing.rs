//! A tool takes only what is its own, on hosts with many addresses and other programs.

use crate::site::*;
use crate::support::*;
use netslice::port::{Claim, Intake, Networks};
use netslice::wire::{Builder, Mac, Prefix};
use netslice_lab::{Line, Namespace, transfer, wait_until};
use std::io;
use std::net::{IpAddr, Ipv6Addr};

const WITHOUT_BPF: &str = "setpriv --bounding-set=-bpf,-sys_admin";

fn batch(site: &Site, host: &Namespace, lines: impl Iterator<Item = String>) -> io::Result<()> {
    std::fs::write(site.path("batch"), lines.map(|line| line + "\n").collect::<String>())?;
    host.output(&format!("ip -batch {}", site.path("batch"))).map(drop)
}

fn xdp_program(host: &Namespace) -> io::Result<String> {
    let shown = host.output("ip link show left")?;
    Ok(shown.lines().find(|line| line.contains("prog/xdp")).unwrap_or_default().into())
}

#[test]
fn a_router_goes_on_forwarding_on_a_host_with_thousands_of_addresses() -> Test {
    needs_root!("ip", "setpriv");
    for (wrapper, backend) in [("", "xdp"), ("", "packet"), (WITHOUT_BPF, "packet")] {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        let arguments = format!("router {backend}:left {backend}:right");
        let router = spawn_under(&line.middle, wrapper, &arguments)?.ready()?;
        let program = xdp_program(&line.middle)?;
        assert_eq!(program.is_empty(), backend != "xdp");
        let ipv4 =
            (0..2000).map(|n| format!("address add 198.18.{}.{}/32 dev lo", 8 + n / 250, n % 250));
        let ipv6 = (0..100).map(|n| format!("address add 2001:db8:8::{n}/128 dev lo nodad"));
        let whole = ["route add local 198.18.99.0/24 dev lo".into()];
        batch(&site, &line.middle, ipv4.chain(ipv6).chain(whole))?;
        for own in ["198.18.15.249", "2001:db8:8::99", "198.18.99.7"] {
            let own = own.parse()?;
            wait_until("the host to answer", || {
                transfer::connect(&line.a, &line.middle, own).is_ok()
            })?;
        }
        for address in Line::FAR {
            transfer::connect(&line.a, &line.b, address)?;
        }
        assert_eq!(xdp_program(&line.middle)?, program, "a new program resets some links");
        stop(router)?;
    }
    Ok(())
}

#[test]
fn the_host_keeps_65536_prefixes_and_a_claim_has_as_many() -> Test {
    needs_root!("ip");
    let numbered = |subnet: u16, n: u32| {
        IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, subnet, n as u16, 0, 0, 0, 1))
    };
    let all = |subnet| (0..65_536).map(move |n| Prefix::new(numbered(subnet, n), 64).unwrap());
    let site = Site::new();
    let line = Line::new()?;
    line.middle.output("ip link set lo up")?;
    batch(&site, &line.middle, all(1).map(|prefix| format!("route add local {prefix} dev lo")))?;
    for backend in BACKENDS {
        let claimed = Networks::new(&all(2).collect::<Vec<_>>())?;
        let intake = Intake::transit().claim(Claim::from_set(&claimed));
        let mut ours = Probe::open(&line.middle, &port(backend, "left"), intake)?;
        let mut sender = Probe::on(&line.a)?;
        let datagram = |from, to| {
            Builder::udp((numbered(from, 65_535), 1).into(), (numbered(to, 65_535), 2).into())
                .build()
        };
        let mut taken = || {
            let transit = datagram(2, 9);
            sender.send_all(&[datagram(2, 1), datagram(3, 1), transit.clone()]);
            let frames = ours.receive_until(|frames| frames.contains(&transit)).unwrap();
            [2, 3].map(|from| frames.contains(&datagram(from, 1)))
        };
        assert_eq!(taken(), [true, false], "{backend}");
        claimed.replace(&all(3).collect::<Vec<_>>())?;
        assert_eq!(taken(), [false, true], "{backend}");
        let too_many = claimed.replace(&all(2).chain(all(3).take(1)).collect::<Vec<_>>());
        assert_has(&too_many.unwrap_err().to_string(), "the limit is 65536");
    }
    Ok(())
}

#[test]
fn a_capture_that_has_dropped_root_follows_a_new_address() -> Test {
    needs_root!("ip", "tcpdump");
    let line = Line::new()?.address_hosts()?;
    let mut command = line.middle.command(NETSLICE);
    command.args("exec tcpdump -l -n -Z nobody -c 1 -i xdp:left udp".split(' '));
    let tcpdump = netslice_lab::Process::spawn(&mut command)?.saying("listening on")?;
    let own = Line::addresses(3)[0];
    line.middle.add_address("left", own, 24)?;
    transfer::connect(&line.a, &line.middle, own)?;
    Probe::on(&line.a)?.send(&udp("198.18.0.1:1", "198.19.0.1:2").build());
    assert_has(&tcpdump.wait()?.success()?.stdout, "198.19.0.1.2");
    Ok(())
}

fn dhcp_offer(to: &str, station: Mac, client: Mac) -> Vec<u8> {
    let mut message = [0; 240];
    message[..3].copy_from_slice(&[2, 1, 6]);
    message[28..34].copy_from_slice(&client.0);
    let offer = udp("198.19.0.2:67", to).payload(&message);
    offer.macs(Mac([2, 0, 0, 0, 0, 1]), station).build()
}

#[test]
fn the_host_gets_its_dhcp_offers_and_a_router_forwards_those_of_others() -> Test {
    needs_root!("ip");
    let own = Mac([2, 0, 0, 0, 0, 2]);
    let other = Mac([2, 0, 0, 0, 0, 9]);
    for backend in BACKENDS {
        let line = Line::new()?;
        with_builder_macs(&line)?;
        let arguments = format!("nat --inside left --outside {}", port(backend, "right"));
        let nat = start(&line.middle, &arguments)?;
        let mut server = Probe::on(&line.b)?;
        let before = snmp(&line.middle, "Ip", "InAddrErrors")?;
        server.send(&dhcp_offer("198.19.0.50:68", own, other));
        server.send(&dhcp_offer("198.19.0.50:68", own, own));
        let arrived = || snmp(&line.middle, "Ip", "InAddrErrors").unwrap() - before;
        wait_until("the offer", || arrived() > 0)?;
        stop(nat)?;
        assert_eq!(arrived(), 1, "{backend}");
    }
    Ok(())
}

#[test]
fn a_forged_offer_does_not_get_around_the_nat_through_a_kernel_that_forwards() -> Test {
    needs_root!("ip");
    let own = Mac([2, 0, 0, 0, 0, 2]);
    let line = Line::new()?;
    with_builder_macs(&line)?;
    let line = line.address_subnets()?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    for has_address in [true, false] {
        if !has_address {
            line.middle.output("ip -4 address flush dev right")?;
        }
        let site = Site::new();
        let nat = site.start_in(&line.middle, "nat --inside xdp:left --outside xdp:right")?;
        Probe::on(&line.b)?.send(&dhcp_offer("198.18.0.2:68", own, own));
        site.await_stats(&nat, "the drop", |it| {
            it.account.dropped.contains_key("not_for_the_nat")
        })?;
        assert_eq!(snmp(&line.middle, "Ip", "ForwDatagrams")?, 0);
        stop(nat)?;
    }
    Ok(())
}

#[test]
fn a_second_taker_of_the_same_traffic_is_refused() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_subnets()?;
    let refused = |arguments: &str| {
        refusal(spawn_under(&line.middle, "", &format!("{arguments} --duration 2s"))?.wait()?);
        io::Result::Ok(())
    };
    for tool in ["bridge packet:left packet:right", "nat --inside left --outside right"] {
        let first = start(&line.middle, tool)?;
        let second = spawn_under(&line.middle, "", &format!("{tool} --duration 2s"))?;
        let cause = format!("process {} already takes this traffic of left", first.id());
        assert_has(&refusal(second.wait()?), &cause);
        stop(first)?;
    }
    let by_filter = |filter| format!("bridge left,filter={filter} right,filter={filter}");
    let _tools = [start(&line.middle, &by_filter("udp"))?, start(&line.middle, &by_filter("tcp"))?];
    refused(&by_filter("udp"))?;
    refused("router xdp:left xdp:right")?;
    Ok(())
}

#[test]
fn a_name_that_is_in_use_is_refused() -> Test {
    let site = Site::new();
    let tool = "bridge null:,flows=0 null:,flows=0 --name edge";
    let first = site.start(tool)?;
    let said = refusal(site.run(&format!("{tool} --duration 2s"))?);
    assert_has(&said, &format!("--name edge: process {} has that name", first.id()));
    drop(first);
    stop(site.start(tool)?)?;
    Ok(())
}

#[test]
fn hosts_keep_us_as_their_router_while_the_kernel_does_not_forward() -> Test {
    needs_root!("ip", "nft");
    for (wrapper, tool) in [
        ("", "router xdp:left,addr=2001:db8::7 right"),
        (WITHOUT_BPF, "router left,addr=2001:db8::7 right"),
        ("", "nat --inside left,addr=2001:db8::7 --outside right"),
    ] {
        let line = Line::new()?.address_subnets()?;
        let tool = spawn_under(&line.middle, wrapper, tool)?.ready()?;
        for router in ["2001:db8::1", "2001:db8::7"] {
            line.a.output(&format!("ip -6 route replace default via {router}"))?;
            transfer::connect(&line.a, &line.b, Line::FAR[1])?;
            assert_has(&line.a.output(&format!("ip neigh show {router}"))?, " router ");
        }
        drop(tool);
        assert_eq!(line.middle.output("nft list ruleset")?, "");
    }
    Ok(())
}
