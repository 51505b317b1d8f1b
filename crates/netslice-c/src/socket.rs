//! The socket-like level of the API, which copies packets in and out.

use crate::boundary::*;
use crate::loan::{Outputs, TO_ROUTE};
use crate::slice::{Slice, State};
use netslice::{Frame, guest};
use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

const ROUTED: i32 = -1;
const CHECKSUM: u32 = 1;
const TRUNCATED: u32 = 2;
/// The most packets and bytes that are written between two checks for a full port. That much always
/// fits the TX backlog.
const BURST: usize = 256;
const BURST_BYTES: usize = 24 << 10;

/// `struct netslice_packet`. Its `data` is NULL, or has `capacity` bytes to read into or `length` to write.
#[repr(C)]
struct Packet {
    data: *mut u8,
    capacity: u32,
    length: u32,
    port: i32,
    flags: u32,
    time_ns: u64,
}

/// Returns how many packets were read, and the untruncated length of the last.
fn read(slice: &Slice, packets: &mut [Packet], timeout: c_int) -> Outcome<(c_int, c_int)> {
    let state = &mut *try_exclusive(&slice.state)?;
    slice.before_receive(state)?;
    require(packets.iter().all(|it| !it.data.is_null()), "a packet's data is NULL")?;
    let mut count = 0;
    let mut whole = 0;
    for packet in packets {
        if state.unread.is_empty() {
            if count == 0 {
                slice.receive(state, timeout)?;
            } else {
                // A failure is reported by the next call, so that this one can return its packets.
                let _ = state.slice.receive_any(&mut state.loan.frames);
            }
            state.unread.extend(state.loan.frames.drain());
        }
        let Some(frame) = state.unread.pop_front() else { break };
        let len = frame.len().min(packet.capacity as usize);
        // SAFETY: `data` is not NULL, so it has `capacity` bytes.
        unsafe { packet.data.copy_from(frame.as_ptr(), len) };
        packet.length = len as u32;
        packet.port = frame.port() as i32;
        packet.flags = if len < frame.len() { TRUNCATED } else { 0 };
        packet.time_ns = frame.timestamp().as_nanos();
        count += 1;
        whole = frame.len() as c_int;
        state.slice.context().consume(frame);
    }
    slice.announce_unread(state);
    Ok((count, whole))
}

fn check(packet: &Packet, state: &mut State) -> Outcome<()> {
    require(!packet.data.is_null(), "a packet's data is NULL")?;
    require(packet.flags & !CHECKSUM == 0, "a packet is truncated, or has unknown flags")?;
    let is_frame = (14..=Frame::MAX_LEN).contains(&(packet.length as usize));
    require(is_frame, "a packet is shorter than an Ethernet header, or longer than any buffer")?;
    match packet.port {
        ROUTED => require(state.outputs.forwarder.is_some(), "routing needs NETSLICE_ROUTING"),
        port => require((port as usize) < state.slice.context().outputs(), "there is no such port"),
    }
}

/// Sends one burst from the start of `packets`, and returns its length.
fn write_burst(packets: &[Packet], State { slice, outputs, .. }: &mut State) -> usize {
    let cx = slice.context();
    let mut count = 0;
    let mut bytes = 0;
    for packet in packets.iter().take(BURST) {
        // SAFETY: `check` has refused NULL, so `data` has `length` bytes.
        let data = unsafe { std::slice::from_raw_parts(packet.data, packet.length as usize) };
        let Some(mut frame) = cx.create(data) else { break };
        if packet.flags & CHECKSUM != 0
            && let Ok(mut ip) = frame.packet_mut()
        {
            ip.recompute_checksums();
        }
        outputs.send(frame, if packet.port == ROUTED { TO_ROUTE } else { 1 << packet.port }, cx);
        count += 1;
        bytes += data.len();
        if bytes >= BURST_BYTES {
            break;
        }
    }
    outputs.route(cx);
    count
}

fn write(slice: &Slice, packets: &[Packet], timeout: c_int) -> Outcome {
    let state = &mut *try_exclusive(&slice.state)?;
    packets.iter().try_for_each(|packet| check(packet, state))?;
    let mut deadline = Deadline::after(timeout);
    let mut taken = 0;
    let failure = loop {
        if let Err(error) = state.slice.check() {
            break Some(error.into());
        }
        state.serve_timer();
        match state.slice.push() {
            None if taken == packets.len() => break None,
            None => match write_burst(&packets[taken..], state) {
                0 => break Some(Outputs::no_buffer()),
                count => taken += count,
            },
            Some(pause) => {
                let pause = deadline.left().map_or(pause, |left| left.min(pause));
                if pause.is_zero() {
                    break None;
                }
                if slice.is_interrupted() || !guest::pause(pause) {
                    // Packets that were taken are reported first, and the interrupt stays pending.
                    break (taken == 0).then(|| slice.interruption());
                }
            }
        }
    };
    match failure {
        Some(failure) if taken == 0 => Err(failure),
        _ => Ok(taken as c_int),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_read(
    slice: Handle<Slice>,
    packets: *mut Packet,
    count: usize,
    timeout: c_int,
) -> c_int {
    // SAFETY: the header asks for `count` packets.
    call(|| Ok(read(slice.get()?, unsafe { array_mut(packets, count) }?, timeout)?.0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_write(
    slice: Handle<Slice>,
    packets: *const Packet,
    count: usize,
    timeout: c_int,
) -> c_int {
    // SAFETY: the header asks for `count` packets.
    call(|| write(slice.get()?, unsafe { array(packets, count) }?, timeout))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_recv(
    slice: Handle<Slice>,
    data: *mut u8,
    capacity: usize,
    port: Option<&mut MaybeUninit<c_int>>,
    timeout: c_int,
) -> c_int {
    let capacity = capacity.try_into().unwrap_or(u32::MAX);
    let mut one = [Packet { data, capacity, length: 0, port: 0, flags: 0, time_ns: 0 }];
    call(|| {
        let (_, whole) = read(slice.get()?, &mut one, timeout)?;
        if let Some(port) = port {
            port.write(one[0].port);
        }
        Ok(whole)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_send(
    slice: Handle<Slice>,
    data: *mut u8,
    length: usize,
    port: c_int,
    flags: c_uint,
    timeout: c_int,
) -> c_int {
    let length = length.try_into().unwrap_or(u32::MAX);
    let one = [Packet { data, capacity: 0, length, port, flags, time_ns: 0 }];
    call(|| Ok(write(slice.get()?, &one, timeout)? * length as c_int))
}
