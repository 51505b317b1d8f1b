//! Two routers share flows by ECMP, with the BIRD configuration that `docs/ecmp.md` explains.

use crate::site::*;
use crate::support::*;
use netslice_lab::{Namespace, Process, Signal, wait_until};
use std::io;
use std::net::UdpSocket;
use std::time::Duration;

const ROUTER: &str = include_str!("../../../../examples/bird-router.conf");
const NEIGHBOUR: &str = include_str!("../../../../examples/bird-neighbour.conf");
const HOSTS: [&str; 2] = ["198.18.0.2", "198.19.0.2"];
const FLOWS: usize = 64;

pub fn bird(
    site: &Site,
    inside: &Namespace,
    name: &str,
    configuration: &str,
) -> io::Result<Process> {
    std::fs::write(site.path(name), configuration)?;
    site.spawn(inside.command("bird"), &format!("-f -c ${name} -s ${name}.ctl"))
}

#[test]
fn flows_move_to_the_other_router_when_netslice_alone_is_killed() -> Test {
    needs_root!("ip", "bird");
    let site = Site::new();
    let [a, b, first, second] = [(); 4].map(|()| Namespace::new().unwrap());
    let hosts = [a, b];
    let routers = [first, second];
    let mut birds = Vec::new();
    // Router n has 198.18.n.1 towards the first host, and 198.19.n.1 towards the second.
    for (router, n) in routers.iter().zip(1..) {
        for (host, device, net) in [(&hosts[0], "left", 18), (&hosts[1], "right", 19)] {
            router.veth(device, host, &format!("eth{n}"), 1)?;
            router.add_address(device, [198, net, n, 1].into(), 24)?;
            host.add_address(&format!("eth{n}"), [198, net, n, 2].into(), 24)?;
        }
        let own = ROUTER
            .replace("198.18.1.", &format!("198.18.{n}."))
            .replace("198.19.1.", &format!("198.19.{n}."));
        birds.push(bird(&site, router, &format!("router{n}"), &own)?);
    }
    let far = NEIGHBOUR.replace("198.18.", "198.19.").replace("65001", "65002");
    for ((host, address), configuration) in hosts.iter().zip(HOSTS).zip([NEIGHBOUR, &far]) {
        host.set_up("lo", true)?;
        host.add_address("lo", address.parse()?, 32)?;
        host.sysctl("ipv4/fib_multipath_hash_policy", "1")?;
        birds.push(bird(&site, host, address, configuration)?);
    }
    let netslice =
        |n: usize| site.start_in(&routers[n], "router left right --beacon netslice0 --slices 1");
    let await_next_hops = |count: usize| {
        let has = |host: &Namespace| {
            host.output("ip route show 198.18.0.0/15")
                .is_ok_and(|route| route.matches("via").count() == count)
        };
        wait_until(&format!("{count} next hops"), || hosts.iter().all(has))
    };

    let bind = |side: usize| {
        let socket = hosts[side].run(|| UdpSocket::bind((HOSTS[side], 0))).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        socket
    };
    let flows: Vec<_> = (0..FLOWS).map(|_| [bind(0), bind(1)]).collect();
    let crosses = |from: &UdpSocket, to: &UdpSocket| {
        from.send_to(b"x", to.local_addr().unwrap()).is_ok() && to.recv(&mut [0]).is_ok()
    };
    // Returns how many packets each of the routers has forwarded meanwhile.
    let await_flows = |routers: &[&Process]| {
        let sent = || {
            routers
                .iter()
                .map(|router| site.stats(router).unwrap().account.sent)
                .collect::<Vec<_>>()
        };
        let before = sent();
        wait_until("every flow", || {
            flows.iter().all(|[near, far]| crosses(near, far) && crosses(far, near))
        })?;
        Ok::<Vec<_>, io::Error>(
            sent().iter().zip(before).map(|(now, before)| now - before).collect(),
        )
    };

    let [mut victim, survivor] = [netslice(0)?, netslice(1)?];
    await_next_hops(2)?;
    assert!(await_flows(&[&victim, &survivor])?.iter().all(|&sent| sent >= 16));
    victim.signal(Signal::KILL)?;
    await_next_hops(1)?;
    assert!(await_flows(&[&survivor])?[0] >= 2 * FLOWS as u64 && !birds[0].has_ended());

    let restarted = netslice(0)?;
    await_next_hops(2)?;
    assert!(await_flows(&[&restarted, &survivor])?.iter().all(|&sent| sent >= 16));
    site.run(&format!("ctl -i {} health", restarted.id()))?.success()?;

    // A machine that hangs: BGP's hold time is four minutes, so only BFD can end this wait.
    freeze(&mut birds[1])?;
    await_next_hops(1)?;
    assert!(await_flows(&[&restarted])?[0] >= 2 * FLOWS as u64);
    assert_eq!(snmp(&routers[0], "Ip", "ForwDatagrams")?, 0);
    Ok(())
}
