//! Devices come and go, and are left as they were found.

use crate::support::*;
use netslice::port::Intake;
use netslice_lab::{Line, Namespace, Signal, wait_until};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

fn details(inside: &Namespace, device: &str) -> io::Result<String> {
    inside.output(&format!("ip -details link show {device}"))
}

fn await_traffic(line: &Line) -> io::Result<()> {
    let before = line.b.counters("eth0")?.received;
    wait_until("traffic", || line.b.counters("eth0").is_ok_and(|now| now.received > before + 100))
}

#[test]
fn kill_9_under_load_leaves_nothing_and_a_restart_works() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = Line::new()?.address_hosts()?;
        line.middle.add_address("left", Line::addresses(3)[0], 24)?;
        let flood = start(&line.a, "gen packet:eth0 --rate 50kpps")?;
        for _ in 0..3 {
            let mut bridge = bridge(&line.middle, backend)?;
            await_traffic(&line)?;
            assert_has(&details(&line.middle, "left")?, "promiscuity 1");
            bridge.signal(Signal::KILL)?;
            bridge.wait()?;
        }
        stop(flood)?;
        for device in ["left", "right"] {
            let details = details(&line.middle, device)?;
            assert!(details.contains("promiscuity 0") && !details.contains("xdp"), "{details}");
        }
        netslice_lab::transfer::connect(&line.a, &line.middle, Line::addresses(3)[0])?;
    }
    Ok(())
}

/// Runs alone in a child process, since other tests' descriptors would spoil the count.
#[test]
fn two_hundred_cycles_of_open_and_close_leak_nothing() -> Test {
    needs_root!();
    if std::env::var_os("NETSLICE_TEST_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe()?);
        let own_name = std::thread::current().name().unwrap().to_owned();
        let output = alone.env("NETSLICE_TEST_ALONE", "1").arg(own_name).output()?;
        assert_has(&String::from_utf8_lossy(&output.stdout), "1 passed");
        return Ok(());
    }
    let line = Line::new()?;
    let in_use = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared =
            maps.lines().filter(|map| map.contains("memfd:") || map.contains("socket:")).count();
        (std::fs::read_dir("/proc/self/fd").unwrap().count(), shared)
    };
    let before = in_use();
    for backend in BACKENDS.into_iter().cycle().take(200) {
        let mut probe = Probe::open(&line.middle, &port(backend, "left"), Intake::transit())?;
        probe.send(&[0; 60]);
        assert_ne!(in_use(), before);
    }
    assert_eq!(in_use(), before);
    await_arrival(&line.a, 200).map_err(Into::into)
}

/// Calls `bpf(2)` with a command that returns a descriptor.
#[allow(unsafe_code)]
fn bpf(command: u32, attributes: [u64; 8]) -> OwnedFd {
    // SAFETY: the attributes, and what they point to, outlive the call.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, &attributes, 64) };
    assert!(fd >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, so nothing else owns it.
    unsafe { OwnedFd::from_raw_fd(fd as i32) }
}

/// Attaches an XDP program named `intruder` that passes everything, and returns its link.
fn attach_intruder(device: u32) -> OwnedFd {
    const BPF_PROG_LOAD: u32 = 5;
    const BPF_LINK_CREATE: u32 = 28;
    const BPF_PROG_TYPE_XDP: u64 = 6;
    const BPF_XDP: u64 = 37;
    // The program is `r0 = XDP_PASS; exit`.
    let code = [0xb7 | (2 << 32), 0x95u64];
    let type_and_length = BPF_PROG_TYPE_XDP | (2 << 32);
    let licence = c"MIT".as_ptr() as u64;
    let name = u64::from_ne_bytes(*b"intruder");
    let program =
        bpf(BPF_PROG_LOAD, [type_and_length, code.as_ptr() as u64, licence, 0, 0, 0, name, 0]);
    let program_and_device = program.as_raw_fd() as u64 | (u64::from(device) << 32);
    bpf(BPF_LINK_CREATE, [program_and_device, BPF_XDP, 0, 0, 0, 0, 0, 0])
}

#[test]
fn another_xdp_program_is_named_and_left_alone() -> Test {
    needs_root!("ip");
    let line = Line::new()?;
    let index = line.middle.output("cat /sys/class/net/left/ifindex")?.trim().parse()?;
    let _link = line.middle.run(|| Ok(attach_intruder(index)))?;
    assert_has(&refusal(spawn_under(&line.middle, "", "sink xdp:left")?.wait()?), "`intruder`");
    let port = &run(&line.middle, "sink left --count 0")?.ports[0].info;
    assert_eq!(port.backend, netslice::port::Backend::Packet);
    assert_has(&port.notes[0], "`intruder`");
    assert_has(&details(&line.middle, "left")?, "xdp");
    Ok(())
}

#[test]
fn link_flaps_cause_no_spin_and_traffic_resumes() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?;
        let bridge = bridge(&line.middle, backend)?;
        let flood = start(&line.a, &format!("gen {} --rate 20kpps", port(backend, "eth0")))?;
        let ends =
            [(&line.middle, "left"), (&line.middle, "right"), (&line.a, "eth0"), (&line.b, "eth0")];
        for (inside, device) in ends.into_iter().cycle().take(20) {
            inside.set_up(device, false)?;
            std::thread::sleep(Duration::from_millis(10));
            inside.set_up(device, true)?;
            for (inside, device) in ends {
                inside.await_running(device)?;
            }
            await_traffic(&line)?;
        }
        line.middle.set_up("left", false)?;
        for tool in [&bridge, &flood] {
            // The sum of `utime` and `stime` in proc_pid_stat(5).
            let ticks = || {
                let stat = std::fs::read_to_string(format!("/proc/{}/stat", tool.id())).unwrap();
                stat.split(' ')
                    .skip(13)
                    .take(2)
                    .map(|ticks| ticks.parse::<u64>().unwrap())
                    .sum::<u64>()
            };
            wait_until("the tool to rest", || {
                let before = ticks();
                std::thread::sleep(Duration::from_millis(300));
                ticks() == before
            })?;
        }
        stop(flood)?;
        stop(bridge)?;
    }
    Ok(())
}

#[test]
fn a_deleted_device_ends_the_tool_by_name() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = Line::new()?;
        let bridge = bridge(&line.middle, backend)?;
        line.middle.output("ip link delete right")?;
        line.middle.veth("right", &line.b, "eth0", 1)?;
        assert_has(&refusal(bridge.wait()?), "the device right is gone");
    }
    Ok(())
}

#[test]
fn the_generator_waits_for_carrier() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?;
        line.a.set_up("eth0", false)?;
        let generator =
            start(&line.middle, &format!("gen {} --count 3000", port(backend, "left")))?;
        assert_has(&generator.stderr(), "waiting for carrier");
        line.a.set_up("eth0", true)?;
        assert_eq!(summary(generator.wait()?)?.account.sent, 3000);
        await_arrival(&line.a, 3000)?;
    }
    Ok(())
}

#[test]
fn each_kind_of_device_opens_or_is_refused_with_the_reason() -> Test {
    needs_root!("ip");
    let line = Line::new()?;
    for command in [
        "link add br0 type bridge",
        "link add mv link left type macvlan",
        "tuntap add dev tap mode tap",
        "tuntap add dev tun mode tun",
    ] {
        line.middle.output(&format!("ip {command}"))?;
    }
    for kind in ["", "xdp:", "packet:"] {
        for device in ["right", "br0", "mv", "tap"] {
            line.middle.set_up(device, true)?;
            run(&line.middle, &format!("sink {kind}{device} --count 0"))?;
        }
        for (device, reason) in
            [("tun", "does not carry Ethernet"), ("lo", "loopback"), ("absent", "has lo, left")]
        {
            assert_has(
                &refusal(spawn_under(&line.middle, "", &format!("sink {kind}{device}"))?.wait()?),
                reason,
            );
        }
    }
    Ok(())
}

#[test]
fn a_mode_that_is_passed_over_comes_with_the_kernels_own_words() -> Test {
    needs_root!("ip");
    let line = Line::new()?;
    line.a.output("ip link set eth0 mtu 9000")?;
    let ports = run(&line.middle, "bridge xdp:left xdp:right --count 0")?.ports;
    assert_eq!([0, 1].map(|port| ports[port].info.mode.as_str()), ["generic", "copy"]);
    assert_has(&ports[0].info.notes.join("\n"), "Peer MTU is too large");
    assert_has(&ports[1].info.notes[0], "veth has no zero-copy mode");
    let forced = spawn_under(&line.middle, "", "sink xdp:right,mode=zero-copy")?.wait()?;
    assert_has(&refusal(forced), "veth has no zero-copy mode");
    Ok(())
}

#[test]
fn tune_sets_queues_and_napi_threads_and_puts_them_back() -> Test {
    needs_root!("ethtool");
    let line = Line::with_queues(4, 4)?;
    line.a.output("ethtool -L eth0 rx 1 tx 1")?;
    line.middle.output("ethtool -L left rx 1 tx 1")?;
    let state = || {
        Ok::<_, io::Error>((
            line.middle.output("ls /sys/class/net/left/queues")?,
            line.middle.output("cat /sys/class/net/left/threaded")?,
        ))
    };
    let before = state()?;
    let sink = start(&line.middle, "sink xdp:left --tune --slices 2 --placement same-core")?;
    assert_eq!(state()?, ("rx-0\nrx-1\ntx-0\ntx-1\n".into(), "1\n".into()));
    let said = sink.stderr();
    let threads: Vec<_> = said
        .lines()
        .filter_map(|line| Some(line.split_once("  tuned the NAPI thread ")?.1))
        .collect();
    assert_eq!(threads.len(), 2, "{said}");
    for (thread, cpu) in threads.iter().filter_map(|line| line.split_once(" of left to CPU ")) {
        assert_has(
            &std::fs::read_to_string(format!("/proc/{thread}/status"))?,
            &format!("Cpus_allowed_list:\t{cpu}\n"),
        );
    }
    stop(sink)?;
    assert_eq!(state()?, before);
    Ok(())
}
