//! Forwards a million frames between two ports, with threads and a loop of its own.
//!
//!     cargo run --release --example own_loop -- eth0 eth1

use netslice::{Account, Batch, Needs, Offloads, Options, PortSpec, Ports, Result, Slice};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

const FRAMES: usize = 1_000_000;

fn forward(mut slice: Slice, total: &AtomicUsize) -> Result<Account> {
    slice.plan().u_peer.pin()?;
    let mut batch = Batch::with_capacity(64);
    while total.load(Relaxed) < FRAMES {
        let mut moved = 0;
        for (from, to) in [(0, 1), (1, 0)] {
            moved += slice.receive(from, &mut batch)?;
            slice.send(to, &mut batch);
        }
        total.fetch_add(moved, Relaxed);
        if moved == 0 {
            // In an event loop, poll `slice.descriptor()` instead.
            slice.wait(Some(Duration::from_millis(100)))?;
        }
    }
    Ok(slice.close())
}

fn run(specs: &[PortSpec]) -> Result<Account> {
    let needs = Needs::new().offloads(Offloads::SuperFrames);
    let mut ports = Ports::open(specs, &Options::default(), &needs)?;
    let slices = (0..ports.plan().slices.len()).map(|index| ports.slice(index));
    let slices = slices.collect::<Result<Vec<_>>>()?;
    let total = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let spawn = |slice| scope.spawn(move || forward(slice, total));
        let mut account = Account::default();
        for thread in slices.into_iter().map(spawn).collect::<Vec<_>>() {
            account += &thread.join().expect("a slice panicked")?;
        }
        Ok(account)
    })
}

fn main() -> std::process::ExitCode {
    let specs: Result<Vec<_>> = std::env::args().skip(1).map(|name| name.parse()).collect();
    let account = specs.and_then(|specs| run(&specs));
    netslice::cli::exit_code(account.map(|account| println!("{account}")))
}

#[test]
fn it_forwards_between_null_ports() -> Result<()> {
    let account = run(&["null:".parse()?, "null:".parse()?])?;
    assert!(account.balanced() && account.sent >= FRAMES as u64, "{account}");
    Ok(())
}
