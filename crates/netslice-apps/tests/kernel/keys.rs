//! For `scripts/test-kernel`: shakes hands with a gateway, and prints the SAs for `ip xfrm`.
//! With an argument, it writes that gateway's key and prints the lines of its file.

#[path = "../pair/mod.rs"]
mod pair;

use pair::reference::ReferencePeer;
use std::net::UdpSocket;
use std::time::Duration;

fn main() -> std::io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    if std::env::args().len() > 1 {
        std::fs::write("site.key", pair::key(1).to_text().expose())?;
        std::fs::set_permissions("site.key", PermissionsExt::from_mode(0o600))?;
        println!("private_key_file = 'site.key'\npeer_public_key = '{}'", pair::key(0).public());
        return Ok(());
    }
    let socket = UdpSocket::bind(pair::path(1).remote)?;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut reference = ReferencePeer::new(1);
    let mut offer = ReferencePeer::offer();
    let mut response = [0; 500];
    // Bare ESP, which the kernel takes without a daemon.
    offer[5] = 0;
    let noise = reference.noise(&offer);
    socket.send_to(&reference.envelope(&noise), pair::path(0).remote)?;
    let len = socket.recv(&mut response)?;
    let hosts = ["1 2"].into_iter().chain(std::iter::repeat("2 1"));
    for (hosts, keys) in hosts.zip(reference.finish(&response[..len])) {
        let key: String = keys.key.expose().iter().map(|byte| format!("{byte:02x}")).collect();
        println!("{hosts} {:#x} 0x{key}", keys.spi);
    }
    Ok(())
}
