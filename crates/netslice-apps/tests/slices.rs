//! Two gateways in one graph, on two real threads.

mod pair;

use netslice::{Batch, Context, Graph, Needs, Options, PortSpec, Stage, Time};
use netslice_apps::gateway::*;
use pair::*;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const LEN: usize = 300;

/// Notes each SPI and nonce. For some packets it sends a forgery ahead, and a copy by the other slice.
struct Meddler(Arc<Mutex<Vec<[u8; 12]>>>);

impl Stage for Meddler {
    fn needs(&self) -> Needs {
        Needs::new().handoff()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut seen = self.0.lock().unwrap();
        for frame in batch.drain() {
            if (LEN..2 * LEN).contains(&frame.len()) {
                seen.push([&frame[42..46], &frame[50..58]].concat().try_into().unwrap());
                if seen.len().is_multiple_of(100) {
                    let [mut forged, copy] = [(); 2].map(|()| cx.duplicate(&frame).unwrap());
                    forged[46] += 1;
                    cx.send(WAN, forged);
                    cx.hand_to(1 - cx.replica(), copy);
                }
            }
            cx.send(cx.opposite(), frame);
        }
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.send_all(WAN, batch);
    }
}

#[test]
fn a_million_packets_on_two_slices_use_no_nonce_twice_and_arrive_once() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let mut graph = Graph::new();
    let noted = Arc::clone(&seen);
    let mut controls = [0, 1].map(|side| {
        let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &ROUTING[side]);
        let id = control.configure(&[tunnel(side, |keys| keys.rekey_bytes = 20 << 20)]).unwrap()[0];
        control.set_path(id, Some(path(side)));
        let frames = (side == 0).then(|| datagram(0).min_len(LEN).build());
        let again = gateway.clone();
        graph = std::mem::take(&mut graph)
            .port(&format!("lan{side}"), PortSpec::null(frames))
            .stage(&format!("selectors{side}"), move |_| Selectors::new(&gateway))
            .stage(&format!("esp{side}"), move |_| Protect::new(&again))
            .link(&format!("lan{side} <-> selectors{side}.0"))
            .link(&format!("selectors{side}.1 <-> esp{side}.0"))
            .link(&format!("esp{side}.1 <-> meddler.{side}"));
        control
    });
    let mut options = Options::default();
    options.slices = Some(2);
    options.duration = Some(Duration::from_secs(120));
    let running =
        graph.stage("meddler", move |_| Meddler(Arc::clone(&noted))).start(&options).unwrap();
    let started = Instant::now();
    while seen.lock().unwrap().len() < 1_000_000 && !running.has_ended(Duration::from_millis(5)) {
        controls.iter_mut().for_each(|it| it.poll(Time::from_nanos(1 << 60) + started.elapsed()));
    }
    let account = running.stop().unwrap().summary.account;
    let seen = seen.lock().unwrap();
    let count = seen.len() as u64;
    let spis = seen.iter().map(|it| &it[..4]).collect::<HashSet<_>>();
    assert!(count >= 1_000_000 && seen.iter().collect::<HashSet<_>>().len() == seen.len());
    assert!([0, 1].iter().all(|index| spis.iter().any(|spi| spi[3] == *index)));
    // A copy that comes later than the window lasts is taken for one with the next high bits of the
    // extended number (RFC 4303, A2.2), and so fails its ICV.
    let [bad_icv, replayed] = ["bad_icv", "replayed"].map(|reason| account.dropped[reason]);
    assert_eq!(account.sent, count, "{account}");
    // The gateways' own handshakes and dummy packets are created too. One that a busy machine has
    // delayed can be rejected, and is then not consumed.
    let meddled = 2 * (count / 100);
    let rejected = meddled..=account.created - account.consumed;
    assert!(rejected.contains(&(bad_icv + replayed)), "{account}");
    assert!(bad_icv >= count / 100 && replayed >= count / 200, "{account}");
}
