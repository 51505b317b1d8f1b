//! A router on a host that also has containers, with the kernel's forwarding and NAT for those.

use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Namespace, transfer};
use std::net::{IpAddr, TcpListener, TcpStream};

/// Tables for `iptables-restore` in the shape of Docker's. Port 8080 of the host leads to port 80 of `published`.
pub fn docker_rules(bridge: &str, subnet: &str, published: &str) -> String {
    format!(
        "*nat
:DOCKER - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A POSTROUTING -s {subnet} ! -o {bridge} -j MASQUERADE
-A DOCKER -i {bridge} -j RETURN
-A DOCKER ! -i {bridge} -p tcp --dport 8080 -j DNAT --to-destination {published}:80
COMMIT
*filter
:FORWARD DROP [0:0]
:DOCKER - [0:0]
:DOCKER-USER - [0:0]
:DOCKER-ISOLATION-STAGE-1 - [0:0]
:DOCKER-ISOLATION-STAGE-2 - [0:0]
-A FORWARD -j DOCKER-USER
-A FORWARD -j DOCKER-ISOLATION-STAGE-1
-A FORWARD -o {bridge} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -o {bridge} -j DOCKER
-A FORWARD -i {bridge} ! -o {bridge} -j ACCEPT
-A FORWARD -i {bridge} -o {bridge} -j ACCEPT
-A DOCKER -d {published} ! -i {bridge} -o {bridge} -p tcp --dport 80 -j ACCEPT
-A DOCKER-ISOLATION-STAGE-1 -i {bridge} ! -o {bridge} -j DOCKER-ISOLATION-STAGE-2
-A DOCKER-ISOLATION-STAGE-1 -j RETURN
-A DOCKER-ISOLATION-STAGE-2 -o {bridge} -j DROP
-A DOCKER-ISOLATION-STAGE-2 -j RETURN
-A DOCKER-USER -j RETURN
COMMIT
"
    )
}

/// A line whose middle forwards, with a container at 198.18.9.2 behind the bridge `docker0`.
fn container_host(site: &Site) -> std::io::Result<(Line, Namespace)> {
    let line = Line::new()?.address_subnets()?;
    let container = Namespace::new()?;
    line.middle.veth("veth0", &container, "eth0", 1)?;
    line.middle.kernel_bridge("docker0", &["veth0"])?;
    line.middle.output("ip address add 198.18.9.1/24 dev docker0")?;
    container.output("ip address add 198.18.9.2/24 dev eth0")?;
    container.output("ip route add default via 198.18.9.1")?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    std::fs::write(site.path("rules"), docker_rules("docker0", "198.18.9.0/24", "198.18.9.2"))?;
    line.middle.output(&format!("iptables-nft-restore {}", site.path("rules")))?;
    for rule in [
        "-I DOCKER-USER -i left -o right -j ACCEPT",
        "-I DOCKER-USER -i right -o left -m conntrack --ctstate ESTABLISHED,DNAT -j ACCEPT",
        "-I DOCKER-USER -m conntrack --ctstate INVALID -j DROP",
        "-t nat -A DOCKER -p tcp --dport 2222 -j DNAT --to-destination 198.18.0.2:22",
    ] {
        line.middle.output(&format!("iptables-nft {rule}"))?;
    }
    Ok((line, container))
}

/// Moves a megabyte each way between `client` and a server, and returns the client's address as the server sees it.
fn exchange(
    client: &Namespace,
    dialled: &str,
    server: &Namespace,
    port: u16,
) -> std::io::Result<IpAddr> {
    let listener = server.run(|| TcpListener::bind(("0.0.0.0", port)))?;
    let near = client.run(|| {
        TcpStream::connect_timeout(&dialled.parse().unwrap(), netslice_lab::WAIT_TIMEOUT)
    })?;
    let (far, seen_as) = listener.accept()?;
    for (from, to) in [(&near, &far), (&far, &near)] {
        to.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
        transfer::tcp(from, to, 1 << 20)?;
    }
    Ok(seen_as.ip())
}

#[test]
fn routed_masqueraded_and_published_traffic_keep_working() -> Test {
    needs_root!("ip", "iptables-nft");
    for backend in BACKENDS {
        let site = Site::new();
        let (line, container) = container_host(&site)?;
        let router = site.start_in(
            &line.middle,
            &format!("router {} {}", port(backend, "left"), port(backend, "right")),
        )?;
        let host: IpAddr = "198.19.0.1".parse()?;
        assert_eq!(exchange(&container, "198.19.0.2:81", &line.b, 81)?, host);
        assert_eq!(exchange(&line.b, "198.19.0.1:8080", &container, 80)?, Line::FAR[0]);
        // The replies of the first leave by the bridge, and those of the second by a port.
        assert_eq!(exchange(&line.a, "198.18.9.2:80", &container, 80)?, Line::B[0]);
        assert_eq!(exchange(&line.b, "198.19.0.1:2222", &line.a, 22)?, Line::FAR[0]);
        assert_eq!(site.stats(&router)?.account.sent, 0);
        // That host is the target of a translation, so its connections are all the kernel's.
        line.a.output("ip address add 198.18.0.3/24 dev eth0")?;
        line.a.output("ip route replace default via 198.18.0.1 src 198.18.0.3")?;
        exchange(&line.a, "198.19.0.2:82", &line.b, 82)?;

        let health = site.run(&format!("ctl -i {} health", router.id()))?.stdout;
        let account = stop(router)?.account;
        if backend.contains("generic") {
            assert_has(&health, "all traffic is left to the kernel");
        } else {
            assert!(account.sent > 0 && account.counters["handed_back"] > 0, "{account}");
        }
    }
    Ok(())
}

#[test]
fn the_nat_hands_back_what_is_for_a_container_and_lets_no_stranger_in() -> Test {
    needs_root!("ip", "iptables-nft");
    let site = Site::new();
    let (line, container) = container_host(&site)?;
    line.middle.output(
        "iptables-nft -t nat -D DOCKER -p tcp --dport 2222 -j DNAT --to-destination 198.18.0.2:22",
    )?;
    let nat = site.start_in(
        &line.middle,
        "nat --inside left --outside right --forward tcp:2223=198.18.0.2:22",
    )?;
    let host: IpAddr = "198.19.0.1".parse()?;
    assert_eq!(exchange(&line.a, "198.18.9.2:80", &container, 80)?, Line::B[0]);
    assert_eq!(exchange(&line.a, "198.19.0.2:81", &line.b, 81)?, host);
    assert_eq!(exchange(&container, "198.19.0.2:82", &line.b, 82)?, host);
    // Only `--ctstate DNAT` lets this one in.
    assert_eq!(exchange(&line.b, "198.19.0.1:2223", &line.a, 22)?, Line::FAR[0]);

    line.b.run(|| std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(b"x", "198.18.9.2:80"))?;
    site.await_stats(&nat, "the drop", |it| it.account.dropped.contains_key("not_for_the_nat"))?;
    Ok(())
}
