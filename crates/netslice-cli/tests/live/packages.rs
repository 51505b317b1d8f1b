//! What `make install` and `make deb` give, and the units in it.

use crate::c_library::{LIBRARY, ROOT, STRICT};
use crate::captures::shell;
use crate::drop_in::DROP_IN;
use crate::site::Site;
use crate::support::*;
use netslice_lab::{Line, Namespace, WAIT_TIMEOUT, transfer};
use std::os::unix::net::UnixDatagram;
use std::{fs, io};

/// A package is not compressed here, since that takes long for two debug builds.
fn make(site: &Site, arguments: &str) -> io::Result<()> {
    let build = site.path("build");
    let bench = netslice_bench().display().to_string();
    let archive = LIBRARY.replace(".so", ".a");
    shell(&format!("mkdir {build} && ln -s {NETSLICE} {bench} {LIBRARY} {archive} {DROP_IN} {build} && DPKG_DEB_COMPRESSOR_LEVEL=0 make -C {ROOT} BUILD={build} {arguments}"))?
        .success()
        .map(drop)
}

#[test]
fn the_contents_of_the_deb_run_the_demo() -> Test {
    needs_root!("make", "dpkg-deb", "dpkg-shlibdeps", "tcpdump", "man");
    let site = Site::new();
    let inside = Namespace::new()?;
    make(&site, "deb")?;
    let deb = site.path("build/*.deb");
    let root = site.path("root");
    assert_has(
        &shell(&format!("dpkg-deb -x {deb} {root} && dpkg-deb -f {deb} Depends"))?
            .success()?
            .stdout,
        "libc6 (>=",
    );
    let netslice = |arguments| {
        site.spawn(inside.command(format!("{root}/usr/bin/netslice")), arguments)?.wait()?.success()
    };
    netslice("demo")?;
    assert_has(&netslice("bench scaling --rounds 1 --duration 100ms")?.stdout, "two slices");
    assert_has(&netslice("exec -- printenv LD_PRELOAD")?.stdout, &format!("{root}/usr/lib/"));
    assert_has(&netslice("exec -- tcpdump -n -i null: -c 1")?.stdout, "UDP");
    assert_has(
        &shell(&format!("man -M {root}/usr/share/man netslice-nat"))?.success()?.stdout,
        "--inside",
    );
    let complete = "COMP_WORDS=(netslice gate); COMP_CWORD=1; _netslice netslice gate netslice; echo $COMPREPLY";
    let script =
        format!("bash -c '. {root}/usr/share/bash-completion/completions/netslice; {complete}'");
    assert_eq!(shell(&script)?.success()?.stdout, "gateway\n");
    Ok(())
}

#[test]
fn an_example_builds_against_a_prefix_that_was_staged() -> Test {
    needs_root!("make", "cc", "pkg-config", "systemd-analyze");
    let site = Site::new();
    let stage = site.path("stage");
    let prefix = site.path("prefix");
    make(&site, &format!("install DESTDIR={stage} PREFIX={prefix}"))?;
    assert!(fs::metadata(&prefix).is_err());
    let script = format!(
        "mv {stage}{prefix} {prefix} && cd {prefix} && export PKG_CONFIG_PATH=$PWD/lib/pkgconfig LD_LIBRARY_PATH=$PWD/lib \
         && cc {STRICT} share/doc/netslice/examples/c/stage.c $(pkg-config --cflags --libs netslice) \
         && ./a.out null: null: 198.19.0.0/16 '--count 1000' && systemd-analyze verify --man=no lib/systemd/system/*"
    );
    let ended = shell(&script)?.success()?;
    assert_has(&ended.stdout, "sent 1000");
    assert!(!ended.stderr.contains("netslice"), "{ended:?}");

    let page = fs::read_to_string(format!("{ROOT}/docs/c.md"))?;
    let statically =
        page.lines().find_map(|line| line.strip_suffix("# linked statically")).unwrap();
    let script = format!(
        "cd {prefix} && export PKG_CONFIG_PATH=$PWD/lib/pkgconfig && rm a.out lib/*.so* \
         && cp share/doc/netslice/examples/c/stage.c program.c && {statically} \
         && ./a.out null: null: 198.19.0.0/16 '--count 1000'"
    );
    assert_has(&shell(&script)?.success()?.stdout, "sent 1000");
    Ok(())
}

/// What keeps a program to the capabilities of a unit.
pub fn bounding_set(unit: &str) -> String {
    let unit = fs::read_to_string(format!("{ROOT}/packaging/{unit}@.service")).unwrap();
    let kept = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    format!(
        "setpriv --no-new-privs --bounding-set=-all,{}",
        kept.to_lowercase().replace("cap_", "+").replace(' ', ",")
    )
}

#[test]
fn each_appliance_says_that_it_is_ready_and_works_with_the_capabilities_of_its_unit() -> Test {
    needs_root!("setpriv", "ip");
    let site = Site::new();
    let manager = UnixDatagram::bind(site.path("notify"))?;
    manager.set_read_timeout(Some(WAIT_TIMEOUT))?;
    fs::write(site.path("local.rules"), "alert udp any any -> any any (content:\"x\"; sid:1;)")?;
    let examples =
        fs::read_dir(format!("{ROOT}/packaging/examples"))?.flatten().map(|entry| entry.path());
    let examples: Vec<_> =
        examples.filter(|path| path.extension().is_some_and(|it| it == "conf")).collect();
    assert_eq!(examples.len(), 7);
    for (example, kind) in examples.iter().flat_map(|example| [(example, ""), (example, "xdp:")]) {
        let text = fs::read_to_string(example)?;
        let arguments = text.lines().find_map(|line| line.strip_prefix("ARGUMENTS=")).unwrap();
        let arguments = arguments
            .replace("eth0", &format!("{kind}right"))
            .replace("eth1", &format!("{kind}left"));
        let arguments = arguments
            .replace("/etc/netslice", &site.path(""))
            .replace("/var/log/netslice", &site.path(""));
        let routes = ["router", "nat", "relay"].iter().any(|tool| arguments.starts_with(tool));
        let line =
            if routes { Line::new()?.address_subnets()? } else { Line::new()?.address_hosts()? };
        let wrapper =
            format!("env NOTIFY_SOCKET={} {}", site.path("notify"), bounding_set("netslice"));
        let tool = spawn_under(&line.middle, &wrapper, &arguments)?.ready()?;
        let mut message = [0; 16];
        assert_eq!(manager.recv(&mut message).map(|len| &message[..len])?, b"READY=1");
        if arguments.starts_with("relay") {
            let receiver = line.b.run(|| std::net::UdpSocket::bind((Line::FAR[0], 5000)))?;
            line.a.run(|| {
                std::net::UdpSocket::bind((Line::B[0], 0))?.send_to(b"x", (Line::A[0], 5000))
            })?;
            receiver.set_read_timeout(Some(WAIT_TIMEOUT))?;
            receiver.recv(&mut message)?;
        } else {
            let (client, server) = transfer::connect(
                &line.a,
                &line.b,
                if routes { Line::FAR[0] } else { Line::B[0] },
            )?;
            transfer::tcp(&client, &server, 50_000)?;
        }
        assert!(stop(tool)?.account.sent > 0, "{arguments}");
    }
    Ok(())
}
