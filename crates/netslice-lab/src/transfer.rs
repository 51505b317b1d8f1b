//! Traffic from the kernel's own stack, checked at the far end.

use crate::{Namespace, WAIT_TIMEOUT};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

/// The length of the pattern. It is a prime, so that the pattern never lines up with a segment or a buffer.
const PERIOD: usize = 1_048_573;

/// Pseudo-random bytes that are the same in every run.
pub fn pattern(len: usize) -> Vec<u8> {
    let mix = |n: u64| ((n ^ (n >> 7)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(mix).collect()
}

/// A TCP connection from `client` to `address` in `server`: the client's end, then the server's.
pub fn connect(
    client: &Namespace,
    server: &Namespace,
    address: IpAddr,
) -> io::Result<(TcpStream, TcpStream)> {
    let listener = server.run(|| TcpListener::bind((address, 0)))?;
    let near = client.run(|| TcpStream::connect_timeout(&listener.local_addr()?, WAIT_TIMEOUT))?;
    let (far, _) = listener.accept()?;
    for end in [&near, &far] {
        end.set_read_timeout(Some(WAIT_TIMEOUT))?;
        end.set_write_timeout(Some(WAIT_TIMEOUT))?;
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
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
    }
    Ok([near, far])
}

/// Sends a numbered datagram there and back, with nothing else in flight, and returns the time.
pub fn round_trip([near, far]: &[UdpSocket; 2], number: u64) -> io::Result<Duration> {
    let started = Instant::now();
    let seen_as = pass_datagram(near, far, far.local_addr()?, number)?;
    pass_datagram(far, near, seen_as, number)?;
    Ok(started.elapsed())
}

/// Sends `number` to `address`, and checks that `to` receives it. Returns the source that `to` saw.
fn pass_datagram(
    from: &UdpSocket,
    to: &UdpSocket,
    address: SocketAddr,
    number: u64,
) -> io::Result<SocketAddr> {
    from.send_to(&number.to_be_bytes(), address)?;
    let mut datagram = [0; 8];
    let (len, source) = to.recv_from(&mut datagram)?;
    if datagram[..len] != number.to_be_bytes() {
        return Err(io::Error::other(format!("another datagram came in place of {number}")));
    }
    Ok(source)
}
