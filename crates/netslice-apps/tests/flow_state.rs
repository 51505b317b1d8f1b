//! The pieces that a user's stage puts before itself: IP reassembly, and streams in order.

mod common;

use common::Random;
use netslice::Time;
use netslice::graph::Mapping;
use netslice::wire::{Builder, header::Tcp};
use netslice::{Batch, Buckets, Context, Graph, Harness, Needs, Options, Stage, TestPort};
use netslice_apps::Reassembler;
use netslice_apps::conntrack::Tracker;
use netslice_apps::flow_export::FlowExport;
use netslice_apps::streams::{Event, Settings, Streams};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const CLIENT: &str = "198.18.0.1:5000";

struct Fragmenter;

impl Stage for Fragmenter {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut fragments = Batch::default();
        batch.drain().for_each(|frame| cx.fragment(frame, 1280, &mut fragments));
        cx.send_all(1, &mut fragments);
    }
}

fn jumbo<S: Stage>(stage: S) -> Harness<S> {
    Harness::with_ports(stage, [(); 2].map(|()| TestPort::new().mtu(9000)))
}

#[test]
fn fragments_of_either_family_make_their_datagram_in_any_order() {
    let mut random = Random(1);
    for (from, to) in [(CLIENT, "198.19.0.1:53"), ("[2001:db8::1]:1", "[2001:db8::2]:2")] {
        for len in [1300, 2465, 8000] {
            let data: Vec<u8> = (0..len).map(|_| random.below(256) as u8).collect();
            let whole = common::udp(from, to).vlan(3, 0).payload(&data).build();
            let mut fragmenter = jumbo(Fragmenter);
            fragmenter.push(0, &whole);
            let mut fragments = fragmenter.take(1);
            assert!(fragments.len() > 1 && fragments.iter().all(|it| it.len() <= 18 + 1280));
            let mut reassembler = jumbo(Reassembler::default());
            while !fragments.is_empty() {
                reassembler.push(0, &fragments.swap_remove(random.below(fragments.len())));
            }
            let [datagram] = &reassembler.take(1)[..] else { panic!("{}", reassembler.account()) };
            assert_eq!(common::sound(datagram).payload(), data);
            assert_eq!(reassembler.account().held, 0);
        }
    }
}

/// What a stage has been told, as text.
#[derive(Default)]
struct Heard {
    /// Of the server, and of the client.
    data: [Vec<u8>; 2],
    others: Vec<String>,
}

struct Listener(Streams, Arc<Mutex<Heard>>);

impl Heard {
    fn note(&mut self, is_from_client: bool, event: Event<'_>) {
        match event {
            Event::Data(data) => self.data[usize::from(is_from_client)].extend(data),
            Event::Field(name, value) => {
                self.others.push(format!("{name} {}", value.escape_ascii()))
            }
            other => self.others.push(format!("{other:?}")),
        }
    }
}

impl Stage for Listener {
    fn needs(&self) -> Needs {
        self.0.needs()
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut heard = self.1.lock().unwrap();
        for frame in batch.iter_mut() {
            self.0.follow(frame, cx, |stream, event| heard.note(stream.is_from_client, event));
        }
        cx.consume_all(batch);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.0
            .expire(cx, |stream, event| self.1.lock().unwrap().note(stream.is_from_client, event));
    }
}

fn listen(fields: &[&'static str], settings: &Settings) -> (Harness, Arc<Mutex<Heard>>) {
    let heard = Arc::<Mutex<Heard>>::default();
    let streams = Streams::new(fields, settings).unwrap();
    let shared = Arc::clone(&heard);
    let graph = Graph::new().port("tap", "eth0".parse().unwrap());
    let graph = graph.stage("it", move |_| Listener(streams.clone(), Arc::clone(&shared)));
    (Harness::for_graph(graph.link("tap -> it"), &Options::default(), &[]).unwrap(), heard)
}

fn ends(port: u16) -> [SocketAddr; 2] {
    [CLIENT.parse().unwrap(), ([198, 19, 0, 1], port).into()]
}

/// The client's sequence numbers wrap soon after this.
const FIRST: u32 = u32::MAX - 100;

fn segment(port: u16, offset: usize, data: &[u8]) -> Vec<u8> {
    let [client, server] = ends(port);
    let sequence = FIRST.wrapping_add(offset as u32);
    Builder::tcp(client, server, Tcp::ACK).sequence(sequence, 1).payload(data).build()
}

fn open(harness: &mut Harness, port: u16) {
    let [client, server] = ends(port);
    harness.push(0, &Builder::tcp(client, server, Tcp::SYN).sequence(FIRST - 1, 0).build());
    harness.push(0, &Builder::tcp(server, client, Tcp::SYN | Tcp::ACK).sequence(0, FIRST).build());
}

#[test]
fn each_byte_is_given_once_and_in_order_whatever_the_segments_and_remaps() {
    let mut random = Random(2);
    for _ in 0..20 {
        let data: Vec<u8> = (0..5000).map(|_| random.below(256) as u8).collect();
        let mut pieces: Vec<_> =
            (0..50).map(|n| 100 * n..(100 * n + 100 + random.below(300)).min(5000)).collect();
        let (mut harness, heard) = listen(&[], &Settings::default());
        open(&mut harness, 9);
        while !pieces.is_empty() {
            let piece = pieces.swap_remove(random.below(pieces.len()));
            harness.push(0, &segment(9, piece.start, &data[piece]));
            if pieces.len() % 20 == 0 {
                harness.remap("it", Mapping::new().replicas(1 + random.below(4))).unwrap();
            }
        }
        harness.advance(Duration::from_secs(700));
        let heard = heard.lock().unwrap();
        assert!(heard.data[1] == data && heard.data[0].is_empty());
        assert_eq!(heard.others, ["End"]);
    }
}

#[test]
fn missing_bytes_are_reported_before_those_behind_them() {
    let (mut harness, heard) = listen(&[], &Settings::default());
    open(&mut harness, 9);
    harness.push_batch(0, &[segment(9, 0, b"one"), segment(9, 10, b"two")]);
    assert_eq!(heard.lock().unwrap().data[1], b"one");
    harness.advance(Duration::from_secs(700));
    let heard = heard.lock().unwrap();
    assert_eq!(heard.data[1], b"onetwo");
    assert_eq!(heard.others, ["Gap", "End"]);
}

#[test]
fn fields_of_http_tls_and_dns_are_reported_once_even_when_sent_byte_by_byte() {
    let (mut harness, heard) = listen(&["http.uri", "tls.sni", "dns.query"], &Settings::default());
    let requests = b"GET /a%20b HTTP/1.1\r\nHost: h\r\n\r\nGET /c HTTP/1.1\r\nHost: h\r\n\r\n";
    let hello = [
        &b"\x16\x03\x01\x00\x3e\x01\x00\x00\x3a\x03\x03"[..],
        &[0; 32],
        b"\x00\x00\x02\x13\x01\x01\x00\x00\x0f\x00\x00\x00\x0b\x00\x09\x00\x00\x06a.test",
    ];
    for (port, bytes) in [(80, &requests[..]), (443, &hello.concat())] {
        open(&mut harness, port);
        (0..bytes.len()).for_each(|at| harness.push(0, &segment(port, at, &bytes[at..=at])));
    }
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01b\x04test\0\0\x01\0\x01";
    harness.push(0, &common::udp(CLIENT, "198.19.0.1:53").payload(query).build());
    assert_eq!(
        heard.lock().unwrap().others,
        ["http.uri /a b", "http.uri /c", "tls.sni a.test", "dns.query b.test"]
    );
}

#[test]
fn limits_are_kept_and_counted() {
    let mut settings = Settings::default();
    settings.max_connections = 2;
    settings.max_memory = 20_000;
    let (mut harness, heard) = listen(&[], &settings);
    (1..=3).for_each(|port| open(&mut harness, port));
    (1..=40).for_each(|n| harness.push(0, &segment(1, 2000 * n, &[7; 1000])));
    let counters = harness.account().counters;
    assert_eq!(counters["streams_table_full"], 2);
    assert!(counters["streams_out_of_memory"] > 0);
    assert!(heard.lock().unwrap().data[1].len() >= 20_000);

    let error = Streams::<()>::new(&["http.hots"], &settings).err().unwrap();
    assert!(error.to_string().contains("`http.hots`: there is no such field"), "{error}");
}

#[test]
fn ports_that_are_used_again_and_long_losses_do_not_end_the_reports() {
    let [client, server] = ends(9);
    let from_client = |flags, sequence| Builder::tcp(client, server, flags).sequence(sequence, 1);
    let from_server =
        |flags, acknowledged| Builder::tcp(server, client, flags).sequence(0, acknowledged).build();
    let (mut harness, heard) = listen(&[], &Settings::default());
    open(&mut harness, 9);
    // A SYN that nobody answers changes nothing.
    harness.push_batch(
        0,
        &[segment(9, 0, b"a"), from_client(Tcp::SYN, 1 << 29).build(), segment(9, 1, b"b")],
    );
    harness.push_batch(
        0,
        &[from_client(Tcp::SYN, 1 << 30).build(), from_server(Tcp::SYN | Tcp::ACK, (1 << 30) + 1)],
    );
    harness.push(0, &from_client(Tcp::ACK, (1 << 30) + 1).payload(b"c").build());
    harness.push_batch(
        0,
        &[from_server(Tcp::ACK, 1 << 31), from_client(Tcp::ACK, 1 << 31).payload(b"d").build()],
    );
    let heard = heard.lock().unwrap();
    assert_eq!(heard.data[1], b"abcd");
    assert_eq!(heard.others, ["End", "Gap"]);
}

#[test]
fn losses_that_overlap_make_no_gap_and_syns_are_soon_forgotten() {
    let mut settings = Settings::default();
    settings.max_connections = 1;
    settings.max_memory = 50_000;
    let (mut harness, heard) = listen(&[], &settings);
    open(&mut harness, 8);
    harness.advance(Duration::from_secs(21));
    open(&mut harness, 9);
    // Some segment always waits for an earlier one.
    let order = (0..500).flat_map(|pair| [2 * pair + 3, 2 * pair]);
    [1].into_iter()
        .chain(order)
        .for_each(|number| harness.push(0, &segment(9, 1000 * number, &[7; 1000])));
    let heard = heard.lock().unwrap();
    assert_eq!((heard.data[1].len(), &heard.others[..]), (1_000_000, &["End".to_owned()][..]));
}

#[test]
fn a_datagram_has_the_mark_of_congestion_of_any_fragment() {
    let mut fragmenter = jumbo(Fragmenter);
    fragmenter.push(0, &common::udp(CLIENT, "198.19.0.1:53").payload(&[7; 2000]).build());
    let mut reassembler = jumbo(Reassembler::default());
    for (fragment, ecn) in fragmenter.take(1).into_iter().zip([2, 3]) {
        reassembler.push(0, &common::patched(fragment, 15, &[ecn]));
    }
    assert_eq!(common::sound(&reassembler.take(1)[0]).traffic_class(), 3);
}

#[test]
fn flows_go_on_expiring_after_time_has_gone_back() {
    let settings =
        netslice::cli::parse_flags(["--collector=198.18.0.9", "--max-flows=100"]).unwrap();
    let mut harness = Harness::new(FlowExport::new(settings).unwrap(), 2);
    let mut push = |port: u16, seconds: u64| {
        let frame = Builder::udp(ends(9)[0], ends(port)[1]).build();
        harness.push_with(0, &frame, |frame| {
            frame.set_timestamp(Time::from_nanos(seconds * 1_000_000_000))
        });
    };
    push(1, 1_000_000);
    (2..=4).for_each(|port| push(port, 100 * u64::from(port)));
    harness.advance(Duration::from_secs(1));
    assert_eq!(harness.account().counters["records_exported"], 3);
}

#[test]
fn neighbour_discovery_is_admitted_only_from_the_link() {
    let tracker = Tracker::new(&Default::default()).unwrap();
    let [from, to] = ["2001:db8::1", "2001:db8::2"].map(|it| it.parse().unwrap());
    let admits = |kind, ttl| {
        let frame = Builder::icmp(from, to, kind, 0, 0).ttl(ttl).payload(&[0; 16]).build();
        tracker.admit(&frame, Time::default(), |_| false).is_ok()
    };
    assert_eq!([admits(135, 255), admits(135, 254), admits(130, 1)], [true, false, false]);
}

#[test]
fn damaged_frames_cause_no_panic_and_are_all_accounted_for() {
    const GRAPH: &str = r#"
        links = ["lan <-> whole <-> meter <-> tunnel <-> wan", "meter.2 -> records"]
        ports = { lan = "eth0", wan = "eth1", records = "null:" }
        stages.whole = { type = "defragment" }
        stages.meter = { type = "flow_export", collector = "198.18.0.9", inline = true, max_flows = 100 }
        stages.tunnel = { type = "vxlan", vni = 1, local = "198.19.0.1", remote = "198.19.0.2" }
    "#;
    let graph = netslice_apps::registry().parse("graph".as_ref(), GRAPH).unwrap();
    let mut harness = Harness::for_graph(graph, &Options::default(), &[]).unwrap();
    let (mut listener, _) = listen(&["http.uri", "dns.query"], &Settings::default());
    let mut samples = vec![segment(80, 0, b"GET / HTTP/1.1\r\n\r\n")];
    for (from, to) in [(CLIENT, "198.19.0.1:53"), ("[2001:db8::1]:1", "[2001:db8::2]:53")] {
        let mut fragmenter = jumbo(Fragmenter);
        fragmenter.push(0, &common::udp(from, to).payload(&[1; 1300]).build());
        samples.extend(fragmenter.take(1));
    }
    let mut random = Random(3);
    for _ in 0..20_000 {
        let sample = samples[random.below(samples.len())].clone();
        let frame = random.damage(sample);
        let tunnel = common::udp("198.19.0.2:9", "198.19.0.1:4789");
        let wrapped = tunnel.payload(&[&[8, 0, 0, 0, 0, 0, 1, 0], &frame[..]].concat()).build();
        listener.push(0, &frame);
        harness.push(harness.port("lan"), &frame);
        harness.push(harness.port("wan"), &random.damage(wrapped));
        harness.advance(Duration::from_millis(5));
    }
    assert!(harness.take(harness.port("lan")).len() > 1000);
    harness.finish();
    let account = harness.account();
    assert!(account.balanced() && account.held == 0, "{account}");
}
