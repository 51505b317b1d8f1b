//! Traffic from the kernel's own stack, checked at the far end.

use crate::{Namespace, PATIENCE};
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

/// A prime, so that the pattern never lines up with a segment or a buffer.
const PERIOD: usize = 1_048_573;

/// Bytes without short repeats.
pub fn pattern(len: usize) -> Vec<u8> {
    let mix = |n: u64| ((n ^ n >> 7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(mix).collect()
}

/// A TCP connection from `client` to `address` in `server`: the client's end, then the server's.
pub fn connect(
    client: &Namespace,
    server: &Namespace,
    address: IpAddr,
) -> io::Result<(TcpStream, TcpStream)> {
    let listener = server.run(|| TcpListener::bind((address, 0)))?;
    let near = client.run(|| TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE))?;
    let (far, _) = listener.accept()?;
    for end in [&near, &far] {
        end.set_read_timeout(Some(PATIENCE))?;
        end.set_write_timeout(Some(PATIENCE))?;
    }
    Ok((near, far))
}

/// Sends `len` bytes from one end to the other, compares every one, and returns how long it took.
pub fn tcp(mut from: &TcpStream, mut to: &TcpStream, len: usize) -> io::Result<Duration> {
    let pattern = pattern(PERIOD);
    let rounds = || (0..len).step_by(PERIOD).map(|at| &pattern[..PERIOD.min(len - at)]);
    let started = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| rounds().try_for_each(|round| from.write_all(round)));
        let mut buffer = vec![0; 1 << 17];
        for expected in rounds().flat_map(|round| round.chunks(1 << 17)) {
            to.read_exact(&mut buffer[..expected.len()])?;
            if buffer[..expected.len()] != *expected {
                return Err(io::Error::other(
                    "the bytes that arrived are not those that were sent",
                ));
            }
        }
        Ok(started.elapsed())
    })
}

/// Two UDP sockets. The first is connected to the second, which takes datagrams from anywhere, since
/// a NAT may be between them.
pub fn udp_pair(ends: [(&Namespace, IpAddr); 2]) -> io::Result<[UdpSocket; 2]> {
    let [near, far] = ends.map(|(host, address)| host.run(|| UdpSocket::bind((address, 0))));
    let near = near?;
    let far = far?;
    near.connect(far.local_addr()?)?;
    for socket in [&near, &far] {
        socket.set_read_timeout(Some(PATIENCE))?;
    }
    Ok([near, far])
}

/// Sends a numbered datagram there and back, with nothing else in flight, and returns the time.
pub fn round_trip([near, far]: &[UdpSocket; 2], number: u64) -> io::Result<Duration> {
    let started = Instant::now();
    let mut datagram = [0; 8];
    let mut address = far.local_addr()?;
    for (from, to) in [(near, far), (far, near)] {
        let len;
        from.send_to(&number.to_be_bytes(), address)?;
        (len, address) = to.recv_from(&mut datagram)?;
        if len != 8 || datagram != number.to_be_bytes() {
            return Err(io::Error::other(format!("another datagram came in place of {number}")));
        }
    }
    Ok(started.elapsed())
}
