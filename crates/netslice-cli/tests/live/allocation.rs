//! Forwarding allocates nothing and, with locked memory, takes no page fault.
#![allow(unsafe_code)]

use crate::support::*;
use netslice::cli::parse_flags;
use netslice::{Batch, Context, Needs, Stage};
use netslice_apps::router::{Router, Routing};
use netslice_apps::{bridge::Bridge, nat::Nat, relay::Relay, switch::Switch};
use netslice_apps::{flow_export::FlowExport, vxlan::Vxlan};
use netslice_lab::{Line, transfer};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const TUNNEL: [&str; 3] = ["--vni=1", "--local=198.19.0.9", "--remote=198.19.0.2"];

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct CountingAllocator;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the contract, which is the same for the system's allocator.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the contract, which is the same for the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// A shipped stage, with a count of what its thread allocated from start to finish.
struct AllocationCounter<S> {
    stage: S,
    allocations: Option<u64>,
}

impl<S> AllocationCounter<S> {
    fn new(stage: S) -> Self {
        AllocationCounter { stage, allocations: None }
    }
}

impl<S: Stage> Stage for AllocationCounter<S> {
    fn needs(&self) -> Needs {
        self.stage.needs()
    }

    fn start(&mut self, cx: &mut Context) {
        self.stage.start(cx);
        // One allocation on purpose shows that the counter works.
        ALLOCATIONS.set(0);
        drop(std::hint::black_box(Box::new(0)));
        assert_eq!(ALLOCATIONS.replace(0), 1);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.stage.process(batch, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.stage.timer(cx);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.allocations = Some(ALLOCATIONS.get());
        self.stage.finish(cx);
    }
}

fn load(line: &Line) -> Test {
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    transfer::tcp(&client, &server, 16 << 20)?;
    run(&line.a, "gen packet:eth0 --size imix --rate 50kpps --count 10000")?;
    Ok(())
}

#[test]
fn forwarding_allocates_nothing() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?.address_hosts()?;
        let running =
            run_stage(&line.middle, backend, 1, |_| AllocationCounter::new(Bridge::new()))?;
        load(&line)?;
        let finished = running.stop()?;
        assert!(finished.summary.account.sent > 2000);
        assert_eq!(finished.stages[0].allocations, Some(0), "{backend}");
    }
    Ok(())
}

fn allocations_of<S: Stage>(
    make: impl Fn() -> S + Send + 'static,
) -> Result<u64, Box<dyn std::error::Error>> {
    let line = Line::new()?.address_subnets()?;
    let running = run_stage(&line.middle, "{}", 1, move |_| AllocationCounter::new(make()))?;
    // New sessions, absent neighbours, errors, and the relay's stream.
    for to in ["198.19.0.2-9 --src-port 1-100", "198.19.77.1", "198.18.0.1 --dst-port 5000"] {
        run(
            &line.a,
            &format!(
                "gen packet:eth0 --via 198.18.0.1 --size imix --rate 20kpps --count 3000 --dst {to}"
            ),
        )?;
    }
    let finished = running.stop()?;
    assert!(finished.summary.account.sent > 300, "{}", finished.summary.account);
    Ok(finished.stages[0].allocations.unwrap())
}

#[test]
fn the_appliances_allocate_nothing() -> Test {
    needs_root!("ip");
    let listen = "198.18.0.1:5000".parse()?;
    let to = ["198.19.0.2:1".parse()?, "198.19.0.2:2".parse()?];
    let counts = [
        allocations_of(|| Switch::new(Default::default()).unwrap())?,
        allocations_of(|| Router::new(&Routing::new()))?,
        allocations_of(|| Nat::new(&Default::default(), &Routing::new()).unwrap())?,
        allocations_of(move || Relay::new(listen, None, &to, &Routing::new()).unwrap())?,
        allocations_of(|| Vxlan::new(parse_flags(TUNNEL).unwrap(), false).unwrap())?,
    ];
    assert_eq!(counts, [0; 5]);
    Ok(())
}

#[test]
fn metering_and_exporting_flows_allocates_nothing() -> Test {
    needs_root!();
    let line = Line::new()?.address_hosts()?;
    line.middle.kernel_bridge("bridge", &["left", "right"])?;
    let meter = FlowExport::new(parse_flags(["--collector=127.0.0.1", "--idle-timeout=1ms"])?)?;
    let make = move |_| AllocationCounter::new(meter.clone());
    let ports = specs(&["eth0", "udp:any"]);
    line.b.set_up("lo", true)?;
    let collector = line.b.run(|| std::net::UdpSocket::bind("127.0.0.1:4739"))?;
    collector.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
    let running =
        line.b.run(|| netslice::start(&ports, &options(1), make).map_err(std::io::Error::other))?;
    load(&line)?;
    collector.recv(&mut [0; 1500])?;
    assert_eq!(running.stop()?.stages[0].allocations, Some(0));
    Ok(())
}

#[test]
fn with_locked_memory_a_loaded_run_takes_no_page_fault() -> Test {
    needs_root!();
    for ports in ["left right", "xdp:left xdp:right"] {
        let line = Line::new()?.address_hosts()?;
        let bridge = start(&line.middle, &format!("bridge {ports} --lock-memory --quiet"))?;
        let faults = || {
            let stat = first_slice_proc_file(&bridge, "stat").unwrap();
            let fields: Vec<_> = stat.split_once("(slice 0) ").unwrap().1.split(' ').collect();
            // These are `minflt` and `majflt` in proc_pid_stat(5).
            [fields[7].to_owned(), fields[9].to_owned()]
        };
        let before = faults();
        load(&line)?;
        assert_eq!(faults(), before, "{ports}");
        assert!(bridge.status("VmLck")? > 8192);
    }
    Ok(())
}
