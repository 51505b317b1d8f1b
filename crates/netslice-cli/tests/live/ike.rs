//! IKEv2 against strongSwan, and between two gateways under load.

use crate::captures::shell;
use crate::gateway_guards::reload;
use crate::strongswan::{Connection, PSK, StrongSwan};
use crate::support::*;
use crate::tunnels::*;
use netslice_lab::{Line, Process, Signal, Sites, transfer, wait_until};
use std::io;

/// Each cipher, and one of the groups with it. The other names are those that strongSwan and we then show.
const SUITES: [(&str, &str, &str, &str); 9] = [
    ("aes128gcm16", "modp2048", "MODP_2048", "aes128-gcm"),
    ("aes256gcm16", "ecp256", "ECP_256", "aes256-gcm"),
    ("chacha20poly1305", "x25519", "CURVE_25519", "chacha20-poly1305"),
    ("aes128-sha256", "ecp384", "ECP_384", "aes128-cbc-sha256"),
    ("aes256-sha256", "modp2048", "MODP_2048", "aes256-cbc-sha256"),
    ("aes128-sha384", "x25519", "CURVE_25519", "aes128-cbc-sha384"),
    ("aes256-sha384", "ecp384", "ECP_384", "aes256-cbc-sha384"),
    ("aes128-sha512", "ecp256", "ECP_256", "aes128-cbc-sha512"),
    ("aes256-sha512", "modp2048", "MODP_2048", "aes256-cbc-sha512"),
];
const USUAL: &str = "aes128-sha256-ecp256";

pub fn lab(sites: Sites) -> io::Result<Lab> {
    let lab = Lab::new(sites)?;
    write_private(&lab.folder.path("site.psk"), &format!("{PSK}\r\n")).map(|()| lab)
}

/// `tunnel` has the lines of the tunnel itself, and `ike` more lines for its table.
fn configure(lab: &Lab, side: usize, ports: &str, tunnel: &str, ike: &str) -> io::Result<()> {
    lab.write(
        side,
        &format!("{ports}\n[[tunnel]]\n{tunnel}\n[tunnel.ike]\npsk_file = 'site.psk'\n{ike}\n"),
    )
}

/// The first site's tunnel without its `remote`, so that it waits for a call.
fn waiting(lab: &Lab) -> String {
    lab.sites.tunnel(0, 0).split_once('\n').unwrap().1.to_owned()
}

#[track_caller]
fn stop_without_faults(gateway: Process) -> io::Result<()> {
    let account = stop(gateway)?.account;
    let faults = ["bad_icv", "replayed", "outside_selectors", "backlog", "bad_handshake"];
    assert!(faults.iter().all(|it| !account.dropped.contains_key(*it)), "{account}");
    Ok(())
}

fn each_suite(we_call: bool) -> Test {
    for (index, (cipher, group, group_name, our_name)) in SUITES.into_iter().enumerate() {
        let family = (index + usize::from(we_call)) % 2;
        let ports = [PORTS, XDP_PORTS, "lan = 'lan'\nwan = 'udp:wan'"][index % 3];
        let prf = ["prfsha256", "prfsha384", "prfsha512"][index % 3];
        let lab = lab(Sites::cabled(1)?)?;
        let tunnel = if we_call { lab.sites.tunnel(0, family) } else { waiting(&lab) };
        configure(&lab, 0, ports, &(tunnel + "rekey_bytes = '1MB'"), "")?;
        let connection = Connection::of(
            &lab,
            family,
            &format!("{cipher}-{prf}-{group}"),
            &format!("{cipher}-{group}"),
        );
        let peer = StrongSwan::start(&lab, &connection, "")?;
        let gateway = lab.start(0, 1 + index % 2)?;
        if !we_call {
            peer.control("--initiate --child it")?;
        }
        lab.await_tunnel()?;
        lab.await_state(0, &format!("up {our_name} "))?;
        // strongSwan rekeys the child and the IKE SA, and then our limit of bytes has us rekey the child.
        peer.control("--rekey --child it")?;
        peer.await_sas("it: #1,", group_name)?;
        peer.control("--rekey --ike it")?;
        peer.await_sas("it: #2,", group_name)?;
        lab.transfer(600_000)?;
        wait_until("our rekey", || lab.handshakes(0) >= 3)?;
        peer.await_sas("it: #2,", group_name)?;
        lab.transfer(10_000)?;
        stop_without_faults(gateway)?;
        wait_until("our delete", || {
            peer.control("--list-sas").is_ok_and(|it| !it.contains("IKEv2"))
        })?;
    }
    Ok(())
}

#[test]
fn we_call_strongswan_with_each_cipher_and_group() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    each_suite(true)
}

#[test]
fn strongswan_calls_us_with_each_cipher_and_group() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    each_suite(false)
}

#[test]
fn a_tunnel_to_strongswan_crosses_a_nat_at_either_end() -> Test {
    needs_root!("charon", "swanctl", "unshare", "nft");
    for (hidden, outside) in [(0, "right"), (1, "left")] {
        let lab = lab(Sites::routed(1)?)?;
        let nat = |command: &str| lab.sites.line.middle.output(&format!("nft {command}"));
        nat(
            "add table ip it ; add chain ip it zone { type filter hook prerouting priority -300 ; }",
        )?;
        nat("add chain ip it out { type nat hook postrouting priority 100 ; }")?;
        let map_to = |zone: u8| {
            nat(&format!(
                "flush table ip it ; add rule ip it zone ip protocol udp ct zone set {zone} ; \
                 add rule ip it out oifname {outside} ip protocol udp masquerade to :2{zone}000-2{zone}009"
            ))
        };
        map_to(1)?;
        let tunnel = if hidden == 0 { lab.sites.tunnel(0, 0) } else { waiting(&lab) };
        let identities = "local_id = 'near.example.org'\nremote_id = 'far@example.org'";
        configure(&lab, 0, PORTS, &(tunnel + "encapsulation = 'esp'"), identities)?;
        let mut connection = Connection::of(&lab, 0, USUAL, "aes128gcm16");
        connection.local_id = "far@example.org".into();
        connection.remote_id = "near.example.org".into();
        if hidden == 0 {
            connection.remote = "%any".into();
        }
        let peer = StrongSwan::start(&lab, &connection, "")?;
        let gateway = lab.start(0, 1)?;
        if hidden == 1 {
            peer.control("--initiate --child it")?;
        }
        lab.await_tunnel()?;
        lab.transfer(100_000)?;
        if hidden == 1 {
            map_to(2)?;
            let Line { a, b, .. } = &lab.sites.line;
            wait_until("the new mapping", || answers([(b, Line::FAR[0]), (a, Line::B[0])]))?;
            lab.await_state(0, "198.18.1.254:2200")?;
        }
        stop_without_faults(gateway)?;
    }
    Ok(())
}

#[test]
fn a_tunnel_to_strongswan_heals_after_either_end_is_killed() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    let lab = lab(Sites::cabled(1)?)?;
    configure(
        &lab,
        0,
        PORTS,
        &lab.sites.tunnel(0, 0),
        "liveness_timeout = '3s'\nike_rekey_time = '2s'",
    )?;
    let connection = Connection::of(&lab, 0, USUAL, "aes128gcm16");
    // It asks every caller for a cookie while another SA is half open.
    let start_peer = || StrongSwan::start(&lab, &connection, "cookie_threshold = 1");
    let mut peer = start_peer()?;
    let mut gateway = lab.start(0, 1)?;
    lab.await_state(0, "ike-sas 2")?;
    lab.await_tunnel()?;

    peer.daemon.signal(Signal::KILL)?;
    lab.await_state(0, "the peer has stopped answering")?;
    peer = start_peer()?;
    lab.await_tunnel()?;

    gateway.signal(Signal::KILL)?;
    gateway.wait()?;
    let gateway = lab.start(0, 1)?;
    lab.await_tunnel()?;
    // INITIAL_CONTACT has ended the old SAs.
    peer.await_sas("ESTABLISHED", "")?;
    Ok(stop_without_faults(gateway)?)
}

#[test]
fn each_pair_of_networks_gets_a_child_sa_from_a_peer_that_narrows() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    let lab = lab(Sites::cabled(1)?)?;
    configure(&lab, 0, PORTS, &lab.sites.tunnel(0, 0), "")?;
    let mut connection = Connection::of(&lab, 0, USUAL, "");
    connection.children = vec![
        "local_ts = 198.19.0.0/25\nremote_ts = 198.18.0.0/24\nesp_proposals = aes256gcm16".into(),
        "local_ts = 2001:db8:1::/64[tcp]\nremote_ts = 2001:db8::/64[tcp]\nesp_proposals = aes256-sha512-ecp384".into(),
    ];
    let _peer = StrongSwan::start(&lab, &connection, "")?;
    let gateway = lab.start(0, 2)?;
    lab.await_state(0, "child SA 198.18.0.0/24 <-> 198.19.0.0/25")?;
    lab.await_state(0, "child SA 2001:db8::/64[protocol 6 ports 0-65535]")?;
    lab.transfer(500_000)?;
    let Line { a, b, .. } = &lab.sites.line;
    assert!(!answers([(a, Line::B[1]), (b, Line::FAR[1])]));
    Ok(stop_without_faults(gateway)?)
}

#[test]
fn strongswans_disagreements_are_explained() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    let lab = lab(Sites::cabled(1)?)?;
    configure(&lab, 0, PORTS, &waiting(&lab), "")?;
    write_private(&lab.folder.path("site.psk"), "another.key")?;
    let _gateway = lab.start(0, 1)?;
    for (proposals, expected) in [
        ("aes128-sha1-modp1024", "the peer's: aes128-sha1-prfsha1-modp1024"),
        (USUAL, "the peer has another pre-shared key"),
    ] {
        let peer = StrongSwan::start(&lab, &Connection::of(&lab, 0, proposals, "aes128gcm16"), "")?;
        assert!(peer.control("--initiate --child it").is_err());
        lab.await_state(0, expected)?;
    }
    Ok(())
}

#[test]
fn a_reload_that_changes_a_tunnel_or_its_remote_deletes_its_sas_at_strongswan() -> Test {
    needs_root!("charon", "swanctl", "unshare");
    let lab = lab(Sites::cabled(1)?)?;
    let tunnel = lab.sites.tunnel(0, 0);
    configure(&lab, 0, PORTS, &tunnel, "")?;
    let peer = StrongSwan::start(&lab, &Connection::of(&lab, 0, USUAL, "aes128gcm16"), "")?;
    let mut gateway = lab.start(0, 1)?;
    lab.await_tunnel()?;
    for changed in [waiting(&lab) + "mtu = 1400", tunnel.replace("198.18.1.2", "198.18.1.3")] {
        configure(&lab, 0, PORTS, &changed, "")?;
        reload(&mut gateway)?;
        let has_no_sa = || peer.control("--list-sas").is_ok_and(|it| !it.contains("IKEv2"));
        wait_until("our delete", has_no_sa)?;
        configure(&lab, 0, PORTS, &tunnel, "")?;
        reload(&mut gateway)?;
        lab.await_tunnel()?;
    }
    Ok(())
}

#[test]
fn the_first_tunnel_of_ike_on_a_socket_needs_a_restart() -> Test {
    needs_root!("ip");
    let lab = lab(Sites::cabled(1)?)?;
    let ports = "lan = 'lan'\nwan = 'udp:wan'";
    lab.configure(ports, 0, "")?;
    let [mut near, _far] = lab.join([1, 1])?;
    configure(&lab, 0, ports, &lab.sites.tunnel(0, 0), "")?;
    near.signal(Signal::HUP)?;
    wait_until("the refusal", || near.stderr().contains("without the port for IKE"))?;
    Ok(lab.await_tunnel()?)
}

#[test]
fn a_stranger_who_alternates_two_faults_gets_each_logged_once() -> Test {
    needs_root!("ip");
    let lab = lab(Sites::routed(1)?)?;
    configure(&lab, 0, PORTS, &waiting(&lab), "")?;
    let gateway = lab.start(0, 1)?;
    let stranger = lab.sites.line.middle.run(|| std::net::UdpSocket::bind("198.18.1.254:0"))?;
    let faults = [(0x10, "speaks IKEv1"), (0x20, "is malformed")];
    for (version, trouble) in faults.repeat(4) {
        let bare_header = [&[1; 8][..], &[0; 9], &[version, 34, 8], &[0; 7], &[28]].concat();
        stranger.send_to(&bare_header, "198.18.1.1:500")?;
        lab.await_state(0, trouble)?;
        wait_until(trouble, || gateway.stderr().contains(trouble))?;
    }
    assert_eq!(faults.map(|(_, trouble)| gateway.stderr().matches(trouble).count()), [1, 1]);
    Ok(())
}

#[test]
fn tshark_decrypts_our_exchanges_also_in_fragments() -> Test {
    needs_root!("charon", "swanctl", "unshare", "tshark");
    let lab = lab(Sites::routed(1)?)?;
    let many: String = (100..160).map(|net| format!("\"198.18.{net}.0/24\", ")).collect();
    let tunnel = lab.sites.tunnel(0, 0).replace("local_nets = [", &format!("local_nets = [{many}"));
    configure(&lab, 0, PORTS, &(tunnel + "rekey_time = '1s'"), "local_id = 'near.example.org'")?;
    let mut connection = Connection::of(&lab, 0, USUAL, "aes128gcm16-x25519");
    connection.remote_id = "near.example.org".into();
    connection.children[0] =
        connection.children[0].replace("remote_ts = ", "remote_ts = 198.18.96.0/19,");
    let peer = StrongSwan::start(&lab, &connection, "fragment_size = 576")?;
    let capture = lab.folder.start_in(&lab.sites.line.middle, "capture right -w $wan.pcap")?;
    let gateway = lab.start(0, 1)?;
    lab.await_tunnel()?;
    wait_until("two rekeys", || lab.handshakes(0) >= 3)?;
    stop_without_faults(gateway)?;
    stop(capture)?;

    let file = lab.folder.path("wan.pcap");
    let tshark = |arguments: &str| {
        Ok::<_, io::Error>(shell(&format!("tshark -n -r {file} {arguments}"))?.success()?.stdout)
    };
    let spis = tshark(
        "-Y isakmp.exchangetype==35 -T fields -E separator=, -e isakmp.ispi -e isakmp.rspi",
    )?;
    let [ei, er, ai, ar] = ["Sk_ei", "Sk_er", "Sk_ai", "Sk_ar"].map(|name| peer.logged_key(name));
    let keys = format!(
        r#"-o 'uat:ikev2_decryption_table:{},{ei},{er},"AES-CBC-128 [RFC3602]",{ai},{ar},"HMAC_SHA2_256_128 [RFC4868]"'"#,
        spis.lines().next().unwrap()
    );
    let ours = tshark(&format!("{keys} -V -Y 'isakmp && ip.src==198.18.1.1'"))?;
    for expected in [
        "IKE_SA_INIT",
        "near.example.org",
        "INITIAL_CONTACT",
        "REKEY_SA",
        "Payload: Delete",
        "Total Fragments: 2",
        "[correct]",
    ] {
        assert!(ours.contains(expected), "{expected}");
    }
    assert!(!ours.contains("Malformed") && !ours.contains("incorrect"));
    assert_has(&peer.log(), "splitting IKE message");
    Ok(())
}

#[test]
fn a_thousand_rekeys_from_both_ends_lose_no_packet_under_load() -> Test {
    needs_root!("ip");
    let lab = lab(Sites::cabled(2)?)?;
    for side in 0..2 {
        configure(&lab, side, PORTS, &(lab.sites.tunnel(side, 0) + "rekey_bytes = '1MB'"), "")?;
    }
    let gateways = lab.join([2, 2])?;
    let drops = || gateways.each_ref().map(|it| lab.folder.stats(it).unwrap().account.dropped);
    lab.transfer(1 << 20)?;
    let before = drops();
    let (client, server) = transfer::connect(&lab.sites.line.a, &lab.sites.line.b, Line::FAR[0])?;
    for _ in (0..1000).take_while(|_| lab.handshakes(0) < 1010) {
        transfer::tcp(&client, &server, 8 << 20).and(transfer::tcp(&server, &client, 8 << 20))?;
    }
    assert!(lab.handshakes(1) > 1000);
    assert_eq!(drops(), before);
    Ok(())
}
