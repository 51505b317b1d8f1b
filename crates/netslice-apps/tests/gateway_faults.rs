//! What a gateway says of its faults, and what one peer or a stranger can do to it, in virtual time.
#![allow(unsafe_code)]

mod pair;

use base64::prelude::*;
use netslice::wire::Builder;
use netslice::{Health, Time};
use netslice_apps::esp::{Cipher, Inbound, Keys, Outbound, Plaintext};
use netslice_apps::gateway::*;
use pair::long::{LongPair, features, tunnel_with};
use pair::reference::{ReferencePeer, to_second};
use pair::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn health(side: &mut Side) -> Health {
    side.protect.status().health()
}

#[track_caller]
fn assert_says(side: &mut Side, text: &str) {
    assert!(side.status().contains(text), "no {text:?} in {:?}", side.status());
}

/// A tunnel between the second side and a third gateway.
fn third_tunnel(side: usize) -> Tunnel {
    let mut tunnel = tunnel(side, |keys| match side {
        0 => keys.private_key = key(2),
        _ => keys.peer_key = key(2).public(),
    });
    tunnel.name = "third".into();
    let nets = if side == 0 { &mut tunnel.local_nets } else { &mut tunnel.remote_nets };
    *nets = vec!["198.18.7.0/24".parse().unwrap()];
    tunnel
}

#[test]
fn health_fails_without_a_tunnel_and_is_degraded_without_one_of_several() {
    let mut pair = Pair::joined(|_| {});
    let status = pair.sides[1].protect.status();
    assert_eq!((status.health(), status.value("tunnel_up")), (Health::Healthy, Some(1.0)));
    let fields = pair.sides[1].protect.command_json(&["tunnels"]).unwrap();
    assert_eq!(fields["tunnels"][0]["state"], "up");
    assert_eq!(fields["tunnels"][0]["remote"], "198.18.1.1:4500");
    assert_eq!(fields["tunnels"][0]["mtu"], 1438);

    pair.sides[1].control.configure(&[tunnel(1, |_| {}), third_tunnel(1)]).unwrap();
    pair.run(SECOND);
    let status = pair.sides[1].protect.status();
    assert!(status.failures.is_empty() && status.degradations.contains("tunnel third is waiting"));

    (0..300).for_each(|_| pair.tick(|_| false));
    let status = pair.sides[0].protect.status();
    assert!(status.failures.contains("tunnel it is silent"), "{status:?}");
    assert_eq!(status.value("tunnel_up"), Some(0.0));
    pair.run(6 * SECOND);
    assert_eq!(health(&mut pair.sides[0]), Health::Healthy);
}

#[test]
fn both_ends_name_a_clock_that_went_back_and_get_over_it() {
    let mut pair = Pair::joined(|_| {});
    pair.run(2 * SECOND);
    pair.sides[0] = Side::new(0, tunnel(0, |_| {}), true);
    pair.lags[0] = (86_400 * SECOND).as_nanos() as u64;
    pair.run(SECOND);
    assert_eq!(pair.carries(), [true; 2]);
    assert_says(&mut pair.sides[0], "our clock has gone back");
    assert_says(&mut pair.sides[1], "the peer's clock has gone back");
}

#[test]
fn a_replayed_initiation_gets_few_answers_and_disturbs_nothing() {
    let mut pair = Pair::joined(|keys| keys.rekey_time = 2 * SECOND);
    let old = pair.log[0].iter().find(|frame| is_handshake(frame)).unwrap().clone();
    pair.sides[0] = Side::new(0, tunnel(0, |_| {}), true);
    pair.run(SECOND);
    pair.log[1].clear();
    for _ in 0..20 {
        (0..10).for_each(|_| assert!(pair.sides[1].open(&old).is_empty()));
        pair.tick(|_| true);
        assert_eq!(pair.carries(), [true; 2]);
    }
    let notices = pair.log[1].iter().filter(|frame| is_handshake(frame) && frame[47] == 3);
    assert!((1..=4).contains(&notices.count()));
    assert!(!pair.sides[0].status().contains("clock"));
}

fn manual_tunnel(side: usize, extended: bool) -> Tunnel {
    let [outbound, inbound] = [side, 1 - side].map(|sender| {
        let [key, auth_key] = [16, 32].map(|len| vec![sender as u8; len].into());
        let mut keys = Keys::new(0x1000 + sender as u32, Cipher::Aes128CbcSha256, key, auth_key);
        keys.extended = extended;
        keys
    });
    let mut tunnel = tunnel(side, |_| {});
    tunnel.keying = Keying::Manual { outbound, inbound };
    tunnel
}

fn manual_side(side: usize, extended: bool, used: u64) -> Side {
    let mut side = Side::new(side, manual_tunnel(side, extended), true);
    side.control.resume(side.id, SequenceState { sent: used, received: used }).unwrap();
    side.control.reserve(side.id, u64::MAX);
    side
}

fn manual_pair(extended: bool, used: u64) -> Pair {
    let mut pair = Pair::of([0, 1].map(|side| tunnel(side, |_| {})));
    pair.sides = [0, 1].map(|side| manual_side(side, extended, used));
    pair
}

#[test]
fn both_ends_name_a_lost_state_file_and_get_over_it() {
    for extended in [false, true] {
        let mut pair = manual_pair(extended, 100_000);
        assert_eq!(pair.carries(), [true; 2]);
        pair.run(2 * SECOND);
        pair.sides[0] = manual_side(0, extended, 0);

        // The notice is dropped, as a peer that does not understand it would do.
        assert!(pair.cross(0, &datagram(0).build()).is_empty());
        pair.tick(|_| false);
        assert_says(&mut pair.sides[1], "the peer's state file was deleted");
        assert_eq!(health(&mut pair.sides[1]), Health::Degraded);

        for _ in 0..10 {
            pair.cross(0, &datagram(0).build());
            pair.tick(|_| true);
        }
        assert_eq!(pair.carries(), [true; 2]);
        assert_says(&mut pair.sides[0], "our state file was deleted");
        assert_says(&mut pair.sides[1], "the peer's state file was deleted");
        assert_eq!(pair.sides.each_mut().map(health), [Health::Healthy; 2]);
    }
}

#[test]
fn a_lost_or_old_state_file_is_got_over_past_the_low_half_of_extended_numbers() {
    for stored in [0, (2 << 32) + 7] {
        let mut pair = manual_pair(true, (1000 << 32) + 100_000);
        assert_eq!(pair.carries(), [true; 2]);
        pair.run(2 * SECOND);
        pair.sides[0] = manual_side(0, true, stored);
        for _ in 0..20 {
            pair.cross(0, &datagram(0).build());
            pair.tick(|_| true);
        }
        assert_eq!(pair.carries(), [true; 2], "{stored}");
        assert_says(&mut pair.sides[0], "our state file was deleted");
    }
}

#[test]
fn sustained_bad_icvs_degrade_a_tunnel_until_an_authentic_packet_comes() {
    let mut pair = manual_pair(true, 0);
    // That is further ahead than any search goes.
    pair.sides[0] = manual_side(0, true, 1 << 60);
    for tick in 0..40 {
        assert!(pair.cross(0, &datagram(0).build()).is_empty());
        pair.tick(|_| false);
        if tick < 20 {
            assert_eq!(health(&mut pair.sides[1]), Health::Healthy);
        }
    }
    assert_says(&mut pair.sides[1], "bad_icv");
    assert_eq!(health(&mut pair.sides[1]), Health::Degraded);
    pair.sides[0] = manual_side(0, true, 0);
    assert_eq!(pair.cross(0, &datagram(0).build()).len(), 1);
    pair.tick(|_| false);
    assert_eq!(health(&mut pair.sides[1]), Health::Healthy);
}

#[test]
fn a_replayed_packet_never_fails_an_idle_manual_tunnel() {
    let mut pair = manual_pair(false, 0);
    let sealed = pair.sides[0].seal(&datagram(0).build()).remove(0);
    pair.sides[1].open(&sealed);
    pair.run(2 * SECOND);
    assert!(pair.sides[1].open(&sealed).is_empty());
    // The notice is dropped, as a peer that does not understand it would do.
    for _ in 0..610 {
        pair.tick(|_| false);
        assert_says(&mut pair.sides[1], "it up");
        assert_ne!(health(&mut pair.sides[1]), Health::Failed);
    }
    assert_eq!(health(&mut pair.sides[1]), Health::Healthy);
}

#[test]
fn neither_a_forged_nor_a_replayed_packet_keeps_a_manual_tunnel_broken() {
    let mut pair = manual_pair(false, 0);
    let mut sealed = pair.sides[0].seal(&datagram(0).build()).remove(0);
    pair.sides[1].open(&sealed);
    pair.run(2 * SECOND);
    pair.sides[1].open(&sealed);
    pair.run(SECOND);
    assert_eq!(health(&mut pair.sides[1]), Health::Healthy);
    assert!(!pair.sides[0].status().contains("state file"));

    pair.run(2 * SECOND);
    *sealed.last_mut().unwrap() ^= 1;
    pair.sides[1].open(&sealed);
    pair.tick(|_| false);
    assert_eq!(health(&mut pair.sides[1]), Health::Healthy);
}

#[test]
fn a_manual_tunnel_reports_a_mute_peer_and_the_end_of_its_numbers() {
    let mut pair = manual_pair(false, 0);
    for _ in 0..110 {
        pair.sides[0].seal(&datagram(0).build());
        pair.tick(|_| false);
    }
    assert_eq!(health(&mut pair.sides[0]), Health::Degraded);
    pair.cross(1, &datagram(1).build());
    pair.tick(|_| false);
    assert_eq!(health(&mut pair.sides[0]), Health::Healthy);

    let mut pair = manual_pair(false, u32::MAX.into());
    pair.tick(|_| false);
    assert_says(&mut pair.sides[0], "used up");
    assert_eq!(health(&mut pair.sides[0]), Health::Failed);
}

#[test]
fn a_reload_of_a_manual_tunnel_lets_no_packet_in_twice() {
    let mut pair = manual_pair(false, 0);
    let [late, fresh] = [(); 2].map(|()| pair.sides[0].seal(&datagram(0).build()).remove(0));
    let far = &mut pair.sides[1];
    let stored = far.control.reserve(far.id, 0).unwrap();
    // This packet arrives while the sequence numbers are being written to the file.
    assert_eq!(far.open(&late).len(), 1);
    let mut changed = manual_tunnel(1, false);
    changed.mtu = Some(1400);
    far.id = far.control.configure(&[changed]).unwrap()[0];
    far.control.resume(far.id, stored).unwrap();
    assert_eq!([far.open(&late).len(), far.open(&fresh).len()], [0, 1]);
}

#[test]
fn no_sa_sends_more_than_twice_rekey_bytes() {
    let mut pair = Pair::joined(|keys| keys.rekey_bytes = 100_000);
    let packet = datagram(0).min_len(1014).build();
    let mut carried = 0;
    for _ in 0..50 {
        carried += (0..10).map(|_| pair.cross(0, &packet).len()).sum::<usize>();
        pair.tick(|frame| !is_handshake(frame));
    }
    assert!((195..=200).contains(&carried), "{carried}");
    assert_eq!(pair.sides[0].protect.dropped("sa_expired"), 500 - carried as u64);
    assert_says(&mut pair.sides[0], "twice rekey_bytes");
    assert_eq!(health(&mut pair.sides[0]), Health::Failed);
    pair.run(6 * SECOND);
    assert_eq!(pair.cross(0, &packet).len(), 1);
    assert_eq!(health(&mut pair.sides[0]), Health::Healthy);
}

#[test]
fn packet_too_big_counts_only_with_a_packet_of_ours_and_from_1280_bytes() {
    let mut pair = Pair::of([0, 1].map(|side| tunnel(side, |_| {})));
    let path = Path {
        local: "2001:db8::1".parse().unwrap(),
        remote: "[2001:db8::2]:4500".parse().unwrap(),
    };
    let near = &mut pair.sides[0];
    near.control.set_path(near.id, Some(path));
    pair.run(SECOND);
    let quote = pair.sides[0].seal(&datagram(0).build()).remove(0).split_off(14);
    let changed = |at: usize| {
        let mut quote = quote.clone();
        quote[at] ^= 0x40;
        quote
    };
    let spi = 48;
    let number = 52;
    for (quote, mtu, inner_mtu) in [
        (changed(spi), 1300, 1406),
        (changed(number), 1300, 1406),
        (quote[..spi].to_vec(), 1300, 1406),
        (quote.clone(), 1279, 1406),
        (quote.clone(), 1400, 1310),
    ] {
        let error = Builder::icmp("2001:db8::fe".parse().unwrap(), path.local, 2, 0, mtu);
        pair.sides[0].open(&error.payload(&quote).build());
        pair.tick(|_| true);
        assert_says(&mut pair.sides[0], &format!("mtu {inner_mtu}"));
    }
}

#[test]
fn one_peers_handshakes_leave_room_for_anothers() {
    let mut pair = Pair::of([third_tunnel(0), tunnel(1, |_| {})]);
    pair.sides[1].control.configure(&[tunnel(1, |_| {}), third_tunnel(1)]).unwrap();
    for stamp in 1..=1100 {
        pair.sides[1].open(&to_second(&ReferencePeer::new(stamp).envelope(&[0; 96])));
    }
    assert!(pair.sides[1].protect.dropped("control_busy") > 1000);
    // This is shorter than the second after which the third gateway would retry.
    pair.run(SECOND / 2);
    assert_says(&mut pair.sides[1], "third up");
}

#[test]
fn a_peer_with_the_first_version_of_the_header_is_named_and_shown_ours() {
    let mut far = Side::new(1, tunnel_with(1, features(|it| it.fec = Some(Fec::Auto))), false);
    let mut reference = ReferencePeer::new(1);
    let noise = reference.noise(&ReferencePeer::offer_with(true));
    let now = Time::from_nanos(1 << 60);
    let response = reference.call(&noise, &mut far, now);
    let keys = reference.finish(&response[0]);

    // A dummy packet confirms the session.
    let mut dummy = vec![0; keys[0].cipher.header_len() + 3 + keys[0].cipher.trailer_len(3)];
    let plaintext = Plaintext { bytes: &mut dummy, len: 3, next_header: 59 };
    Outbound::new(&keys[0], 0).unwrap().seal([plaintext].into_iter());
    far.open(&to_second(&dummy));
    far.control.poll(now + SECOND);
    far.protect.advance(SECOND);
    assert_says(&mut far, "it broken");
    assert_says(&mut far, "upgrade the older end");

    let mut inbound = Inbound::new(&keys[1], 0).unwrap();
    let mut versions = Vec::new();
    for mut frame in far.protect.take(WAN) {
        let opened = inbound.open(&mut frame[42..]).unwrap();
        versions.extend((opened.next_header == 253).then(|| frame[42 + opened.payload.start] >> 4));
    }
    assert_eq!(versions, [2]);
}

#[test]
fn a_new_address_of_ours_reaches_an_idle_peer_though_the_first_packets_are_lost() {
    let mut pair = Pair::joined(|_| {});
    pair.run(5 * SECOND);
    let near = &mut pair.sides[0];
    near.control.set_local_addresses(&[(near.id, None)]);
    pair.tick(|_| true);
    assert_says(&mut pair.sides[0], "it broken");
    assert_says(&mut pair.sides[0], "lost our outer address");

    let near = &mut pair.sides[0];
    near.control.set_local_addresses(&[(near.id, Some([198, 18, 1, 77].into()))]);
    (0..10).for_each(|_| pair.tick(|_| false));
    pair.run(SECOND / 2);
    assert_says(&mut pair.sides[0], "it up");
    assert_says(&mut pair.sides[1], "remote 198.18.1.77:4500");
    assert_says(&mut pair.sides[1], "handshakes 1 ");
}

const CACHE: u64 = 64 << 20;

/// What a peer with deduplication could send, as it comes out of ESP.
fn push_as_peer(pair: &mut LongPair, kind: u8, epoch: u32, body: &[u8]) {
    let frame =
        [&[0; 12][..], &[0x88, 0xb5, 0x20 | kind], &epoch.to_be_bytes(), &[0], body].concat();
    let end = &mut pair.ends[0];
    end.accelerate.push_with(WAN, &frame, |frame| frame.set_mark(end.side.id.mark()));
}

#[test]
fn a_peer_cannot_have_the_whole_cache_swept_for_each_packet() {
    let mut pair = LongPair::joined(features(|it| it.dedup = Some(CACHE)), "");
    let packet = datagram(1).min_len(200).build().split_off(14);
    let logged_at =
        |position: u64| [&(1 << 63 | 1 << 55 | position).to_be_bytes()[..], &packet].concat();

    (1..=100).for_each(|jump| push_as_peer(&mut pair, 0, 1, &logged_at(jump * CACHE)));
    assert_eq!(pair.ends[0].accelerate.take(LAN).len(), 100);

    (2..102).for_each(|epoch| push_as_peer(&mut pair, 0, epoch, &logged_at(0)));
    let new_epochs = pair.ends[0].accelerate.take(LAN).len();
    assert!((1..10).contains(&new_epochs), "{new_epochs}");

    // A restart that comes later is followed at once.
    pair.run(SECOND / 10);
    push_as_peer(&mut pair, 0, 200, &logged_at(0));
    assert_eq!(pair.ends[0].accelerate.take(LAN).len(), 1);

    let end = &mut pair.ends[0];
    let mark = end.side.id.mark();
    end.accelerate.push_with(LAN, &datagram(0).build(), |frame| frame.set_mark(mark));
    let own_epoch = end.accelerate.take(WAN)[0][15..19].to_vec();
    let stale = end.accelerate.dropped("stale");
    for generation in 0..100u32 {
        let report =
            [&own_epoch[..], &generation.to_be_bytes(), &[0; 32], &CACHE.to_be_bytes(), &[0; 13]];
        push_as_peer(&mut pair, 3, 200, &report.concat());
    }
    assert!(pair.ends[0].accelerate.dropped("stale") - stale >= 90);
}

thread_local!(static FREED: Cell<Option<Vec<u8>>> = const { Cell::new(None) });

/// Copies what a thread frees into [`FREED`], while that has room.
struct Recording;

// SAFETY: all is passed on to the system's allocator.
unsafe impl GlobalAlloc for Recording {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract. Zeroing keeps one block's bytes from showing in the next.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if let Ok(Some(mut freed)) = FREED.try_with(Cell::take) {
            // SAFETY: the block has that size, and is allocated until the end of this function.
            let read = |at| unsafe { pointer.add(at).read_volatile() };
            freed.extend((0..layout.size().min(freed.capacity() - freed.len())).map(read));
            FREED.set(Some(freed));
        }
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Recording = Recording;

fn start_recording(max_bytes: usize) {
    FREED.set(Some(Vec::with_capacity(max_bytes)));
}

/// Returns what this thread has freed. An empty or a full recording would prove nothing.
fn stop_recording() -> Vec<u8> {
    let freed = FREED.take().unwrap();
    assert!((1000..freed.capacity()).contains(&freed.len()));
    freed
}

#[test]
fn no_key_of_a_handshake_is_left_in_freed_memory() {
    let mut second = Side::new(1, tunnel(1, |_| {}), false);
    let mut reference = ReferencePeer::new(1);
    let noise = reference.noise(&ReferencePeer::offer());
    start_recording(16 << 20);
    let response = reference.call(&noise, &mut second, Time::from_nanos(1 << 60)).remove(0);
    let freed = stop_recording();
    for key in reference.split(&response) {
        assert!(!freed.windows(key.len()).any(|bytes| bytes == key));
    }
}

#[test]
fn no_key_of_ike_is_left_in_freed_memory() {
    use aes::cipher::{BlockCipherDecrypt, KeyInit};
    start_recording(64 << 20);
    let mut link = pair::ike::Link::new(|_, ike| {
        ike.esp_proposals = Proposals::for_esp("aes128-sha256").unwrap();
        ike.rekey_time = SECOND;
    });
    link.connect();
    let inner = link.pair.cross(0, &datagram(0).build()).remove(0);
    let sealed = link.pair.sides[0].seal(&datagram(0).build()).remove(0);
    // By then the child has been replaced and forgotten, and so have the tunnels.
    link.run(10);
    link.pair.sides.iter_mut().for_each(|side| _ = side.control.configure(&[]).unwrap());
    link.run(2);
    let freed = stop_recording();
    assert!(!freed.windows(15).any(|bytes| bytes == b"only for a test"));
    // The child's key is not known here, so each candidate has to decrypt the start of a packet.
    let [iv, first_block] = [50, 66].map(|at| *sealed[at..].first_chunk::<16>().unwrap());
    let decrypts = |key: &[u8]| {
        let mut block = first_block.into();
        aes::Aes128::new_from_slice(key).unwrap().decrypt_block(&mut block);
        (0..8).all(|at| block[at] ^ iv[at] == inner[14 + at])
    };
    let looks_random = |key: &&[u8]| key.iter().filter(|&&byte| byte == 0).count() < 4;
    assert!(!freed.windows(16).filter(looks_random).any(decrypts));
}

#[test]
fn reading_a_pre_shared_key_leaves_nothing_in_freed_memory_even_if_it_is_refused() {
    const KEY: &str = "Tr0ub4dor.and.3.correct.horse.battery.staple";
    const SITE: &str = "lan = 'null:'\nwan = 'null:'\n[[tunnel]]\nlocal_nets = '198.18.0.0/24'
        remote_nets = '198.19.0.0/24'\n[tunnel.ike]\npsk_file = 'site.psk'";
    let base64 = format!("0s{}", BASE64_STANDARD.encode(KEY));
    let hex = KEY.bytes().fold("0x".to_owned(), |text, byte| format!("{text}{byte:02x}"));
    let cases = [
        (KEY.to_owned(), true),
        (format!("'{KEY}'"), false),
        (base64.clone(), true),
        (base64.replace('=', "!"), false),
        (hex.clone(), true),
        (format!("{hex}!!"), false),
    ];
    let folder = tempfile::tempdir().unwrap();
    let [site_path, key_path] = ["site.toml", "site.psk"].map(|name| folder.path().join(name));
    fs::write(&site_path, SITE).unwrap();
    for (text, is_valid) in cases {
        fs::write(&key_path, &text).unwrap();
        fs::set_permissions(&key_path, PermissionsExt::from_mode(0o600)).unwrap();
        start_recording(16 << 20);
        let was_taken = Site::load(&site_path).is_ok();
        let freed = stop_recording();
        assert_eq!(was_taken, is_valid, "{text}");
        for secret in [KEY, &text] {
            assert!(!freed.windows(12).any(|bytes| *bytes == secret.as_bytes()[..12]), "{text}");
        }
    }
}
