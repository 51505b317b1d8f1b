//! Tests the queue against a model of a driver that does nothing until it is kicked. It has the
//! habits of those zero-copy drivers that QEMU cannot emulate. The indices start just short of 2³².

use super::queue::{Kernel, Setup, XdpQueue};
use super::sizing::Sizing;
use crate::Time;
use crate::frame::{CountedPool, Frame, Pool, PoolSize, SMALL_BUFFER, SmallBuffers};
use crate::port::{Arrival, Queue};
use crate::sys::ring::{Consumer, Producer, in_memory};
use crate::sys::waker::Waker;
use crate::sys::xsk::{BindFlags, CONTINUES, Descriptor, HAS_METADATA, Rings, checksum_request};
use netslice_wire::{Builder, Offload};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};

const RING: usize = 64;
const KICK_BUDGET: usize = 16;

struct Driver {
    fill: Consumer<u64>,
    receive: Producer<Descriptor>,
    transmit: Consumer<Descriptor>,
    completion: Producer<u64>,
    /// Descriptors to deliver, as length and options.
    arriving: VecDeque<(u32, u32)>,
    sent: Vec<Descriptor>,
    stalled: bool,
    refuses_len: Option<u32>,
    need_wakeup: bool,
}

impl Driver {
    /// The NAPI poll of ice, i40e and ixgbe, on `frames` that are each ours or else the host's. The
    /// NIC's ring has `nic_ring` buffers. Returns how many frames the host got.
    fn poll_like_ice(&mut self, nic_ring: u32, frames: impl Iterator<Item = bool>) -> usize {
        let mut to_host = 0;
        for is_ours in frames {
            assert!(
                self.fill.available() > nic_ring,
                "the driver would poll for buffers without end"
            );
            // A buffer whose frame is passed on or dropped is used again at once.
            if !is_ours {
                to_host += 1;
            } else if self.receive.room() > 0 {
                let address = self.fill.pop().unwrap() + 256;
                self.receive.push(Descriptor { address, len: 60, options: 0 });
            } else if self.need_wakeup {
                break;
            }
        }
        to_host
    }
}

type SharedDriver = Arc<Mutex<Driver>>;

struct Model {
    driver: SharedDriver,
    readable: Waker,
}

impl Kernel for Model {
    fn kick_transmit(&mut self) -> io::Result<()> {
        let driver = &mut *self.driver.lock().unwrap();
        let mut result = Ok(());
        let budget = driver.transmit.available().min(driver.completion.room()) as usize;
        let budget = if driver.stalled { 0 } else { budget.min(KICK_BUDGET) };
        for _ in 0..budget {
            let descriptor = driver.transmit.pop().unwrap();
            driver.completion.push(descriptor.address);
            if Some(descriptor.len) == driver.refuses_len {
                result = Err(io::Error::from_raw_os_error(libc::EBUSY));
                break;
            }
            driver.sent.push(descriptor);
        }
        driver.transmit.release();
        driver.completion.publish();
        result
    }

    fn kick_receive(&mut self) {
        let driver = &mut *self.driver.lock().unwrap();
        for _ in 0..driver.fill.available().min(driver.receive.room()) {
            let Some((len, options)) = driver.arriving.pop_front() else { break };
            let address = driver.fill.pop().unwrap();
            assert_eq!(address % SMALL_BUFFER as u64, 0);
            driver.receive.push(Descriptor { address: address + 256, len, options });
        }
        driver.fill.release();
        driver.receive.publish();
    }

    fn missed(&self) -> u64 {
        0
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}

struct Rig {
    queue: Box<XdpQueue<Model>>,
    pool: CountedPool,
    driver: SharedDriver,
}

fn pool() -> CountedPool {
    CountedPool::new(Pool::new(PoolSize { small: 4 * RING, large: 2 }, 0, None).unwrap())
}

fn setup(zero_copy: bool, receives: bool) -> Setup {
    Setup {
        partition: None,
        receive_ring: RING,
        transmit_ring: RING,
        receives,
        bind_flags: BindFlags {
            zero_copy,
            multi_buffer: true,
            need_wakeup: true,
            tx_metadata: false,
        },
        recognises_offloads: false,
        stamped: false,
    }
}

impl Rig {
    fn new(zero_copy: bool, receives: bool) -> Self {
        Self::with(pool(), setup(zero_copy, receives))
    }

    fn with(mut pool: CountedPool, setup: Setup) -> Self {
        let (queue, driver) = Self::open(setup, &mut pool, |_| Ok(())).unwrap();
        Rig { queue, pool, driver }
    }

    fn open(
        setup: Setup,
        pool: &mut CountedPool,
        bind: impl FnOnce(&mut Driver) -> io::Result<()>,
    ) -> io::Result<(Box<XdpQueue<Model>>, SharedDriver)> {
        let size = RING as u32;
        let start = u32::MAX - 20;
        let (fill, kernel_fill) = in_memory(setup.receive_ring.next_power_of_two() as u32, start);
        let (kernel_receive, receive) = in_memory(size, start);
        let (transmit, kernel_transmit) = in_memory(size, start);
        let (kernel_completion, completion) = in_memory(size, start);
        let driver = Arc::new(Mutex::new(Driver {
            fill: kernel_fill,
            receive: kernel_receive,
            transmit: kernel_transmit,
            completion: kernel_completion,
            arriving: VecDeque::new(),
            sent: Vec::new(),
            stalled: false,
            refuses_len: None,
            need_wakeup: setup.bind_flags.need_wakeup,
        }));
        let model = Model { driver: Arc::clone(&driver), readable: Waker::new().unwrap() };
        let rings = Rings { fill, receive, transmit, completion };
        let bind = || bind(&mut driver.lock().unwrap());
        Ok((XdpQueue::open(model, rings, setup, pool, bind)?, driver))
    }

    fn driver(&self) -> MutexGuard<'_, Driver> {
        self.driver.lock().unwrap()
    }

    fn receive(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        let arrival = Arrival { port: 0, time: Time::default(), mtu: 9000 };
        self.queue.receive(32, arrival, &mut frames, &mut self.pool);
        frames
    }

    fn create(&mut self, lens: impl IntoIterator<Item = usize>) -> Vec<Frame> {
        lens.into_iter().map(|len| self.pool.create(len).unwrap()).collect()
    }

    /// Sends as a slice does, by calling `transmit` until nothing is left or in flight.
    fn send(&mut self, mut frames: Vec<Frame>) {
        for _ in 0..100 {
            if self.queue.transmit(&mut frames, &mut self.pool) == 0 && frames.is_empty() {
                return;
            }
        }
        panic!("the ring never drained");
    }

    fn account(&mut self) -> crate::Account {
        let stats = self.queue.stats();
        self.pool.account(&[stats.counts], stats.idle_buffers).0
    }

    fn close(mut self) -> crate::Account {
        let counts = self.queue.close("closed", &mut self.pool);
        let account = self.pool.account(&[counts], 0).0;
        assert!(account.balanced() && account.held == 0, "{account}");
        account
    }
}

#[test]
fn any_number_of_frames_leaves_in_order_and_in_place() {
    for zero_copy in [true, false] {
        for count in [1, 17, 33, RING - 1, RING, RING + 1] {
            let mut rig = Rig::new(zero_copy, true);
            let frames = rig.create(60..60 + count);
            rig.send(frames);
            assert!(rig.driver().sent.iter().map(|sent| sent.len as usize).eq(60..60 + count));
            let account = rig.close();
            assert_eq!((account.sent, account.copied), (count as u64, 0));
        }
    }
}

#[test]
fn forwarding_goes_on_across_the_wrap_of_every_index() {
    let mut rig = Rig::new(true, true);
    rig.driver().arriving.extend((0..1000).map(|n| (60 + n, 0)));
    for _ in 0..100 {
        let frames = rig.receive();
        rig.send(frames);
    }
    assert!(rig.driver().sent.iter().map(|sent| sent.len).eq(60..1060));
    assert_eq!(rig.close().copied, 0);
}

#[test]
fn receiving_resumes_after_every_buffer_was_held() {
    let mut rig = Rig::new(true, true);
    rig.driver().arriving.extend([(60, 0); 1000]);
    let held: Vec<_> = (0..100).flat_map(|_| rig.receive()).collect();
    assert_eq!((held.len(), rig.account().held), (4 * RING, 4 * RING as u64));
    assert!(rig.queue.rx_state().starved);
    drop(held);
    (0..100).for_each(|_| drop(rig.receive()));
    assert_eq!(rig.close().received, 1000);
}

#[test]
fn the_fill_ring_is_populated_when_only_sending() {
    assert_eq!(Rig::new(true, false).driver().fill.available(), RING as u32);
}

#[test]
fn a_bind_finds_the_fill_ring_populated_and_costs_no_buffer_if_it_fails() {
    let mut pool = pool();
    let mut found = 0;
    let refuse = |driver: &mut Driver| {
        found = driver.fill.available();
        Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    };
    assert!(Rig::open(setup(true, true), &mut pool, refuse).is_err());
    assert_eq!((found, pool.buffers.outstanding()), (RING as u32, 0));
}

#[test]
fn a_stalled_ring_holds_its_frames_and_drops_them_at_the_end() {
    let mut rig = Rig::new(true, true);
    rig.driver().stalled = true;
    let mut frames = rig.create([60; RING + 5]);
    rig.queue.fill_tx_ring(&mut frames, &mut rig.pool);
    assert_eq!((frames.len(), rig.account().sent, rig.account().held), (5, 0, RING as u64 + 5));
    drop(frames);
    assert_eq!(rig.close().dropped["closed"], RING as u64);
}

#[test]
fn a_frame_that_the_device_drops_is_not_counted_as_sent() {
    let mut rig = Rig::new(false, true);
    rig.driver().refuses_len = Some(61);
    let frames = rig.create([60, 61, 61, 60, 61]);
    rig.send(frames);
    let account = rig.close();
    assert_eq!((account.sent, account.dropped["tx_refused"]), (2, 3));
}

#[test]
fn chains_are_joined_and_large_or_foreign_frames_are_copied() {
    let mut rig = Rig::new(true, true);
    let mut elsewhere = pool();
    rig.driver().arriving.extend([(1792, CONTINUES), (1792, CONTINUES), (16, 0)]);
    let mut frames: Vec<_> = (0..3).flat_map(|_| rig.receive()).collect();
    frames.push(elsewhere.buffers.alloc(99).unwrap());
    rig.pool.counters.created += 1;
    rig.send(frames);
    let sent: Vec<_> = rig.driver().sent.iter().map(|sent| (sent.len, sent.options)).collect();
    assert_eq!(sent, [(1792, CONTINUES), (1792, CONTINUES), (16, 0), (99, 0)]);
    assert_eq!(rig.close().copied, 2);
    elsewhere.buffers.reclaim();
    assert_eq!(elsewhere.buffers.outstanding(), 0);
}

#[test]
fn the_host_gets_its_frames_while_we_are_stopped_unless_ice_may_wait_for_a_wake_up() {
    let nic_ring = 256;
    let sizing = Sizing::for_zero_copy(vec![0], Some(RING), Some(nic_ring));
    let to_host = |need_wakeup| {
        let size = PoolSize { small: sizing.buffers(), large: 0 };
        let pool = CountedPool::new(Pool::new(size, 0, None).unwrap());
        let mut setup = Setup { receive_ring: sizing.fill, ..setup(true, true) };
        setup.bind_flags.need_wakeup = need_wakeup;
        let every_tenth_is_the_hosts = (1..=10_000).map(|number| number % 10 != 0);
        let rig = Rig::with(pool, setup);
        rig.driver().poll_like_ice(nic_ring as u32, every_tenth_is_the_hosts)
    };
    assert_eq!(to_host(!crate::port::drivers::stalls_with_need_wakeup("ice")), 1000);
    assert!(to_host(true) < 10);
}

#[test]
fn a_partition_goes_on_receiving_while_its_buffers_are_held() {
    let mut pool = pool();
    let partition = pool.buffers.partition(RING + 32);
    let mut rig = Rig::with(pool, Setup { partition, ..setup(true, true) });
    rig.driver().arriving.extend((0..1000).map(|n| (60 + n, 0)));
    for _ in 0..100 {
        let mut frames = rig.receive();
        rig.pool.consume_all(&mut frames);
    }
    assert_eq!((rig.account().received, rig.account().copied), (1000, 0));

    rig.driver().arriving.extend((0..150).map(|n| (60 + n, 0)));
    let held: Vec<_> = (0..100).flat_map(|_| rig.receive()).collect();
    assert!(held.iter().map(|frame| frame.len()).eq(60..210));
    assert!(!rig.queue.rx_state().starved);
    drop(held);
    assert!((100..150).contains(&rig.close().copied));
}

#[test]
fn wide_chunks_carry_long_frames_in_place() {
    let size = PoolSize { small: 4 * RING, large: 2 };
    let pool = CountedPool::new(Pool::with(SmallBuffers::Wide, size, 0, None).unwrap());
    let mut rig = Rig::with(pool, setup(true, true));
    rig.driver().arriving.extend((2000..3840).map(|len| (len, 0)));
    for _ in 0..100 {
        let mut frames = rig.receive();
        // The data then starts in the second half of its chunk.
        frames.iter_mut().for_each(|frame| frame.trim_front(1900));
        rig.send(frames);
    }
    assert!(rig.driver().sent.iter().map(|sent| sent.len).eq(100..1940));
    assert!(rig.driver().sent.iter().all(|sent| sent.address % 4096 == 256 + 1900));
    assert_eq!(rig.close().copied, 0);
}

#[test]
fn the_device_is_asked_only_for_checksums_that_it_can_find() {
    let mut setup = setup(true, false);
    setup.bind_flags.tx_metadata = true;
    let mut rig = Rig::with(pool(), setup);
    let ends = ["198.18.0.1:1", "198.18.0.2:2"].map(|end| end.parse().unwrap());
    let bytes = Builder::udp(ends[0], ends[1]).payload(&[7; 100]).build();
    let mut frames = rig.create([bytes.len(); 3]);
    for (frame, start) in frames.iter_mut().zip([34, 84, 34]) {
        frame.copy_from_slice(&bytes);
        frame.set_offload(Offload::unfinished(start, 6));
    }
    // The last frame is left with no room for a request.
    let (_, _, headroom) = frames[2].address();
    frames[2].prepend(headroom).unwrap();
    rig.send(frames);

    let sent = rig.driver().sent.clone();
    assert!(sent.iter().map(|sent| sent.options).eq([HAS_METADATA, 0, 0]));
    assert!(sent.iter().all(|sent| sent.address % SMALL_BUFFER as u64 >= 16));
    let memory =
        |address: u64, bytes: &mut [u8]| rig.pool.buffers.region().read(address as usize, bytes);
    let mut request = [0; 16];
    assert!(memory(sent[0].address - 16, &mut request) && request == checksum_request(34, 6));
    let mut tunnelled = bytes.clone();
    assert!(memory(sent[1].address, &mut tunnelled));
    assert_eq!(netslice_wire::checksum::sum(&tunnelled[84..]), !0x0707);
    assert_eq!(rig.close().copied, 1);
}
