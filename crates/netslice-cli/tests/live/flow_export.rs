//! `netslice flow-export` with nfdump's collector, and tshark's totals.

use crate::site::Site;
use crate::support::*;
use netslice_lab::{Line, Namespace, Process, transfer, wait_until};
use std::collections::BTreeMap;
use std::io;

/// Packets and bytes, by source and destination address.
type Totals = BTreeMap<[String; 2], [u64; 2]>;

struct Collector {
    folder: Site,
    inside: Namespace,
    process: Process,
}

impl Collector {
    fn start(inside: &Namespace) -> io::Result<Self> {
        inside.set_up("lo", true)?;
        let folder = Site::new();
        let arguments = ["-b", "127.0.0.1", "-p", "4739", "-B", "4000000", "-w", &folder.path("")];
        let process = Process::spawn(inside.command("nfcapd").args(arguments))?;
        wait_until("nfcapd", || inside.proc_net("udp").is_ok_and(|it| it.contains(":1283 ")))?;
        Ok(Collector { folder, inside: inside.clone(), process })
    }

    /// The fields of each record, in nfdump's `format`.
    fn records(self, format: &str) -> io::Result<Vec<Vec<String>>> {
        let is_read = |table: String| table.contains(" 00000000:00000000 00:");
        wait_until("nfcapd to read all", || self.inside.proc_net("udp").is_ok_and(is_read))?;
        let ended = self.process.stop()?;
        assert_has(&(ended.stdout + &ended.stderr), "Sequence Errors: 0, Bad Packets: 0");
        let text = self
            .inside
            .output(&format!("nfdump -6 -q -N -R {} -o fmt:{format}", self.folder.path("")))?;
        let fields = |line: &str| line.split(',').map(|field| field.trim().to_owned()).collect();
        Ok(text.lines().filter(|line| line.contains(',')).map(fields).collect())
    }
}

/// What tshark reads of the outermost IP header of each packet.
fn totals_of_tshark(inside: &Namespace, file: &str) -> io::Result<Totals> {
    let fields =
        "frame.protocols ip.src ip.dst ip.len ipv6.src ipv6.dst ipv6.plen".replace(' ', " -e ");
    let text = inside.output(&format!("tshark -r {file} -T fields -E occurrence=f -e {fields}"))?;
    let mut totals = Totals::new();
    for line in text.lines() {
        let fields: Vec<_> = line.split('\t').collect();
        let (at, header) = match fields[0].split(':').find(|name| ["ip", "ipv6"].contains(name)) {
            Some("ip") => (1, 0),
            Some(_) => (4, 40),
            None => continue,
        };
        let total = totals.entry([fields[at].into(), fields[at + 1].into()]).or_default();
        total[0] += 1;
        total[1] += header + fields[at + 2].parse::<u64>().unwrap();
    }
    Ok(totals)
}

#[test]
fn the_collector_s_totals_equal_tshark_s_on_the_corpus() -> Test {
    needs_root!("nfcapd", "nfdump", "tshark");
    let inside = Namespace::new()?;
    for file in crate::captures::corpus() {
        let file = file.display().to_string();
        let expected = totals_of_tshark(&inside, &file)?;
        let collector = Collector::start(&inside)?;
        let meter = format!("flow-export pcap:{file} --collector 127.0.0.1 --max-flows 10k");
        run(&inside, &meter)?;
        let mut totals = Totals::new();
        for record in collector.records("%sa,%da,%pkt,%byt")? {
            let total = totals.entry([record[0].clone(), record[1].clone()]).or_default();
            (0..2).for_each(|at| total[at] += record[2 + at].parse::<u64>().unwrap());
        }
        assert_eq!(totals, expected, "{file}");
    }
    Ok(())
}

#[test]
fn a_transfer_in_super_frames_counts_as_its_packets_in_each_direction() -> Test {
    needs_root!("nfcapd", "nfdump", "ss");
    const LEN: u64 = 2_000_000;
    let line = Line::new()?.address_hosts()?;
    line.middle.kernel_bridge("bridge", &["left", "right"])?;
    let collector = Collector::start(&line.a)?;
    let meter = start(&line.a, "flow-export eth0 --collector 127.0.0.1 --max-flows 1k")?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[1])?;
    transfer::tcp(&client, &server, LEN as usize)?;
    wait_until("all to be acknowledged", || {
        line.a.output("ss -Hti").is_ok_and(|it| !it.contains("unacked"))
    })?;
    stop(meter)?;

    let records = collector.records("%pr,%sp,%pkt,%byt")?;
    let of =
        |port: u16| records.iter().find(|it| it[0] == "6" && it[1] == port.to_string()).unwrap();
    // A listening socket sends the SYN-ACK, so the server's own socket has not counted that.
    for (host, stream, uncounted) in [(&line.a, &client, 0), (&line.b, &server, 1)] {
        let packets = of(stream.local_addr()?.port())[2].parse::<u64>()? - uncounted;
        assert_has(&host.output("ss -Hti")?, &format!(" segs_out:{packets} "));
    }
    assert!(of(client.local_addr()?.port())[3].parse::<u64>()? > LEN + LEN / 1500 * 72);
    Ok(())
}

#[test]
fn a_full_table_loses_no_packet() -> Test {
    needs_root!("nfcapd", "nfdump");
    let site = Site::new();
    site.run("gen pcap:$many.pcap,write --flows 5000 --count 20000")?.success()?;
    let inside = Namespace::new()?;
    let collector = Collector::start(&inside)?;
    let file = site.path("many.pcap");
    run(
        &inside,
        &format!("flow-export pcap:{file} --collector 127.0.0.1 --max-flows 100 --max-messages 2k"),
    )?;
    let packets =
        collector.records("%pr,%pkt")?.iter().map(|it| it[1].parse::<u64>().unwrap()).sum::<u64>();
    assert_eq!(packets, 20_000);
    Ok(())
}
