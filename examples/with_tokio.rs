//! Answers the pings that are not for the host, in a tokio task, beside another task that prints a count every second.
//!
//!     cargo run --release --example with_tokio -- eth0,addr=198.18.0.9

use netslice::wire::protocol;
use netslice::{Account, Batch, Frame, Needs, Options, PortSpec, Ports, Slice};
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::watch;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Turns an echo request into its reply, or gives the reason to drop the frame.
fn turn_around(frame: &mut Frame) -> std::result::Result<(), &'static str> {
    let packet = frame.packet().map_err(|fault| fault.reason())?;
    if !matches!(packet.protocol(), protocol::ICMP | protocol::ICMPV6) {
        return Err("not_icmp");
    }
    frame.reply(packet.payload().len(), |_same| {}).map_err(|error| error.reason())
}

/// Runs until a port fails, or to the end of a file.
async fn answer(slice: &mut Slice, answered: watch::Sender<u64>) -> Result<()> {
    let descriptor = slice.descriptor()?.try_clone_to_owned()?;
    #[allow(deprecated, reason = "it is sound for an OwnedFd, and its successor is unsafe")]
    let descriptor = AsyncFd::with_interest(descriptor, Interest::READABLE)?;
    let mut batch = Batch::with_capacity(64);
    while !slice.has_ended() {
        let mut readiness = descriptor.readable().await?;
        // Tokio hears only of changes, so it must forget this one before the slice looks for more.
        readiness.clear_ready();
        slice.wait(Some(Duration::ZERO))?;
        while slice.receive(0, &mut batch)? > 0 {
            for mut frame in batch.drain() {
                match turn_around(&mut frame) {
                    Ok(()) => {
                        slice.context().send(0, frame);
                        answered.send_modify(|count| *count += 1);
                    }
                    Err(reason) => slice.context().discard(frame, reason),
                }
            }
            slice.push();
            // Under a flood, the other tasks still get their turn.
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

async fn report(answered: watch::Receiver<u64>) {
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        println!("{} pings answered", *answered.borrow());
    }
}

async fn run(port: PortSpec) -> Result<Account> {
    let mut options = Options::default();
    options.slices = Some(1);
    let mut slice = Ports::open(&[port], &options, &Needs::new())?.slice(0)?;
    let (sender, receiver) = watch::channel(0);
    tokio::spawn(report(receiver));
    tokio::select! {
        ended = answer(&mut slice, sender) => ended?,
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    Ok(slice.close())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let port = std::env::args().nth(1).ok_or("name a port, such as eth0,addr=198.18.0.9")?;
    println!("{}", run(port.parse()?).await?);
    Ok(())
}

#[tokio::test]
async fn every_ping_of_a_peer_is_answered() -> Result<()> {
    use netslice::wire::{Builder, Packet};
    const PINGS: u32 = 200;
    let folder = tempfile::tempdir()?;
    let pipe: PortSpec = format!("pipe:{}/pings", folder.path().display()).parse()?;
    let mut options = Options::default();
    options.slices = Some(1);
    let mut peer = Ports::open(std::slice::from_ref(&pipe), &options, &Needs::new())?.slice(0)?;
    // One at a time, so that each needs a wake-up of its own.
    let pinging = tokio::task::spawn_blocking(move || -> netslice::Result<u32> {
        let mut batch = Batch::default();
        let mut replies = 0;
        for number in 0..PINGS {
            let ping = Builder::icmp([198, 18, 0, 1].into(), [198, 18, 0, 9].into(), 8, 0, number);
            batch.push(peer.context().create(&ping.build()).unwrap());
            peer.send(0, &mut batch);
            while peer.receive(0, &mut batch)? == 0 {
                peer.wait(Some(Duration::from_millis(100)))?;
            }
            let reply = Packet::parse(&batch[0][..]).unwrap();
            replies += u32::from(reply.checksums_are_valid() && batch[0][34] == 0);
            peer.context().consume_all(&mut batch);
        }
        Ok(replies)
    });
    tokio::select! {
        replies = pinging => assert_eq!(replies??, PINGS),
        ended = run(pipe) => panic!("{ended:?}"),
    }
    Ok(())
}
