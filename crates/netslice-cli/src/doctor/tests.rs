//! Tests of faults that no lab can cause, on made-up `/proc` and `/sys` trees.

use super::*;

/// A healthy two-queue NIC on node 1, whose CPUs are 2 and 3, with `files` in place of the usual.
fn machine(files: &[(&str, &str)], change: impl FnOnce(&mut Nic)) -> Snapshot {
    let root = tempfile::tempdir().unwrap();
    let usual = [
        ("proc/net/snmp", "Udp: InDatagrams RcvbufErrors\nUdp: 5 1\n"),
        ("proc/net/netstat", "TcpExt: OfoPruned TCPRcvQDrop\nTcpExt: 1 1\n"),
        ("proc/net/softnet_stat", "000000ff 00000001 00000000\n"),
        (
            "proc/stat",
            "cpu  9 9 9 9 9 9 9 9\ncpu0 0 0 0 0 0 0 0 0\ncpu2 0 0 0 0 0 0 0 0\ncpu3 0 0 0 0 0 0 0 0\n",
        ),
        (
            "proc/interrupts",
            " 40: 0 0 PCI-MSI 1-edge eth0-TxRx-0\n 41: 0 0 PCI-MSI 2-edge eth0-TxRx-1\n",
        ),
        ("proc/irq/40/smp_affinity_list", "2\n"),
        ("proc/irq/41/smp_affinity_list", "3\n"),
        ("proc/sys/net/ipv4/tcp_rmem", "4096\t131072\t6291456\n"),
        ("proc/sys/net/ipv4/tcp_wmem", "4096\t16384\t4000000\n"),
        ("sys/devices/system/node/node1/cpulist", "2-3\n"),
        ("eth0/device/msi_irqs/40", ""),
        ("eth0/device/msi_irqs/41", ""),
    ];
    for (file, text) in usual.iter().chain(files) {
        std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        std::fs::write(root.path().join(file), text).unwrap();
    }
    let sysfs = Some(root.path().join("eth0"));
    let ring = Some((512, 4096));
    let mut nic = Nic {
        name: "eth0".into(),
        running: true,
        queues: 2,
        node: Some(1),
        sysfs,
        ring,
        ..Nic::default()
    };
    change(&mut nic);
    Snapshot::take(root.path(), nic)
}

/// Each finding as its kind, its count and its fix.
fn findings(files: &[(&str, &str)], change: impl FnOnce(&mut Nic)) -> Vec<String> {
    let watch = Watch {
        before: machine(&[], |_| {}),
        after: machine(files, change),
        tcp_target: Some(TcpTarget { rtt: Duration::from_millis(100), bits_per_second: 1e8 }),
    };
    watch
        .findings()
        .iter()
        .map(|one| format!("{} {}: {}", one.kind, one.lost.unwrap_or(0), one.fix))
        .collect()
}

#[test]
fn a_healthy_machine_has_no_findings() {
    assert_eq!(findings(&[], |_| {}), [""; 0]);
}

#[test]
fn each_loss_is_counted_once_in_its_place() {
    let files = [
        ("proc/net/softnet_stat", "000000ff 00000011 00000000\n000000ff 00000004 00000000\n"),
        ("proc/net/netstat", "TcpExt: OfoPruned TCPRcvQDrop\nTcpExt: 3 8\n"),
    ];
    let found = findings(&files, |nic| {
        nic.statistics.overrun = 5;
        nic.statistics.missed = 70;
        nic.statistics.dropped = 20;
        nic.driver_statistics.insert("rx_out_of_buffer".into(), 70);
    });
    assert_eq!(
        found,
        [
            "nic 5: ethtool -A eth0 rx on",
            "dma_ring 70: ethtool -G eth0 rx 4096",
            "backlog 20: sysctl -w net.core.netdev_max_backlog=10000",
            "tcp_pruning 9: sysctl -w net.ipv4.tcp_rmem='4096 131072 16777216'",
        ]
    );
    assert_eq!(findings(&files[..1], |_| {}), [""; 0], "another device's backlog drops");
}

#[test]
fn each_risk_is_flagged_with_its_command() {
    let only = |file, text| findings(&[(file, text)], |_| {}).join("\n");
    assert_eq!(
        only("proc/stat", "cpu2 1 0 2 0 0 0 297 0\ncpu3 0 0 0 300 0 0 0 0\n"),
        "livelock 0: echo c | tee /sys/class/net/eth0/queues/rx-*/rps_cpus"
    );
    assert_eq!(
        only("proc/irq/41/smp_affinity_list", "0\n"),
        "interrupt_node 0: echo 3 > /proc/irq/41/smp_affinity_list"
    );
    assert!(
        only("proc/irq/41/effective_affinity_list", "2\n")
            .starts_with("interrupt_cpu 0: echo 2 > /proc/irq/40/")
    );
    assert!(
        only("proc/interrupts", " 40: 5 4000 x eth0-TxRx-0\n 41: 0 9 x eth0-TxRx-1\n")
            .starts_with("queue_imbalance 0: ethtool -X")
    );
    assert!(
        only("proc/sys/net/ipv4/tcp_wmem", "4096 16384 2000000")
            .ends_with("tcp_wmem='4096 16384 2500000'")
    );
    assert!(only("proc/sys/net/ipv4/tcp_window_scaling", "0").starts_with("tcp_window"));
    assert_eq!(
        findings(&[], |nic| nic.coalescing = Some((3, true))),
        ["coalescing 0: ethtool -C eth0 adaptive-rx off rx-usecs 0"]
    );
    for names in [
        ["rx0_packets", "rx1_packets"],
        ["rx-0.packets", "rx-1.packets"],
        ["queue_0_rx_cnt", "queue_1_rx_cnt"],
    ] {
        let with = |counts: [u64; 2]| {
            findings(&[], |nic| {
                nic.driver_statistics.extend(names.map(String::from).into_iter().zip(counts))
            })
            .len()
        };
        assert_eq!([with([5000, 4000]), with([5000, 100])], [0, 1], "{names:?}");
    }
}

#[test]
fn the_path_follows_the_drivers_features() {
    let why = || String::from("of a reason");
    let all = [
        (XdpSupport::ZeroCopy, "xdp-zero-copy", true),
        (XdpSupport::DoubtfulZeroCopy(why()), "xdp-copy", true),
        (XdpSupport::Copy(why()), "xdp-copy", true),
        (XdpSupport::Generic(why()), "packet", false),
        (XdpSupport::Unusable(why()), "packet", false),
        (XdpSupport::Unknown, "unknown", false),
    ];
    for (xdp, expected, is_reset) in all {
        let nic = Nic { is_ethernet: true, xdp, xdp_resets_link: true, ..Nic::default() };
        let (path, words) = path(&nic);
        assert_eq!((path, words.contains("resets the link")), (expected, is_reset));
    }
}
