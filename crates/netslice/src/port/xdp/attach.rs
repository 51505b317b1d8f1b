//! Attaching the XDP program, and explaining why the kernel will not.

use super::{Xdp, retry_while};
use crate::base::error::{OrExplain, describe};
use crate::port::spec::Kind;
use crate::sys::bpf::{self, Hook};
use crate::sys::{errno, kernel_version, netlink::Netlink};
use crate::{Error, ErrorKind, Result};

impl Xdp {
    /// Attaches the program in native mode if possible. Only `xdp:` without a mode falls back to
    /// generic XDP, since a bare name does better with AF_PACKET.
    pub(super) fn attach_program(&mut self) -> Result<()> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        self.await_free_hook(&mut netlink)?;
        if !self.generic {
            match self.attach_in_mode(&mut netlink)? {
                None => return Ok(()),
                Some(refusal) if self.spec.kind != Kind::Xdp || self.spec.mode.is_some() => {
                    return Err(refusal);
                }
                Some(refusal) if !self.intake.receives() => return Err(refusal),
                Some(refusal) => {
                    self.notes.push(format!("native XDP passed over: {}", refusal.explanation()))
                }
            }
            self.generic = true;
        }
        // Generic XDP sees super-frames whole, which a program can take since Linux 5.18.
        self.multi_buffer |= self.device.is_virtual() && kernel_version() >= (5, 18);
        self.attach_in_mode(&mut netlink)?.map_or(Ok(()), Err)
    }

    /// Fails if the device has an XDP program. A netslice that was just killed is given time to go.
    fn await_free_hook(&self, netlink: &mut Netlink) -> Result<()> {
        let check_hook =
            || match netlink.link(self.device.link.index).ok().and_then(|link| link.xdp_program) {
                Some(id) => Err((id, bpf::program_name(id))),
                None => Ok(()),
            };
        let may_be_ending = |(_, name): &(u32, Option<String>)| {
            self.spec.kind == Kind::Xdp && name.as_ref().is_none_or(|name| name == bpf::NAME)
        };
        retry_while(check_hook, may_be_ending).map_err(|(id, name)| {
            let name = name.map_or(String::new(), |name| format!("`{name}` "));
            Error::new(
                &self.spec,
                format!("the device already has the XDP program {name}(id {id})"),
            )
            .with_kind(ErrorKind::Busy)
            .fix(format!("stop its owner, or use packet:{}", self.device.link.name))
        })
    }

    /// Fails if no mode could work, and returns the refusal if only this one does not.
    fn attach_in_mode(&mut self, netlink: &mut Netlink) -> Result<Option<Error>> {
        let spec = &self.spec;
        let link = &self.device.link;
        let hook = Hook::Xdp { generic: self.generic, multi_buffer: self.multi_buffer };
        let loaded = self.classifier.load_xdp(hook, link.allocated_queues.max(1), self.stamps);
        let loaded = loaded.map_err(|error| {
            let failure = Error::io(spec, "load the XDP program", &error);
            match errno(&error) {
                libc::EPERM | libc::EACCES => Error::new(
                    spec,
                    "XDP needs CAP_BPF and CAP_NET_ADMIN, outside any user namespace",
                )
                .with_kind(ErrorKind::PermissionDenied)
                .fix(format!("run as root, or use packet:{}", link.name)),
                _ if self.intake.has_filters() => failure.fix("try a shorter filter"),
                _ => {
                    failure.fix("without CAP_PERFMON, or with jumbo frames, this needs Linux 5.18")
                }
            }
        })?;
        let Err((error, loaded)) = self.classifier.attach(loaded) else { return Ok(None) };
        let kernel_message =
            netlink.explain_xdp_refusal(link.index, &loaded.program, hook.attach_flags());
        let cause = format!(
            "the kernel refuses the program: {}",
            kernel_message.unwrap_or(describe(&error))
        );
        let refusal = Error::new(spec, cause).with_kind(ErrorKind::Unsupported);
        Ok(Some(match advice(&self.device.driver, &link.name, errno(&error)) {
            Some(advice) => refusal.fix(advice),
            None => refusal,
        }))
    }
}

/// The fix for a driver's refusal of the program, where we know one.
fn advice(driver: &str, device: &str, errno: i32) -> Option<String> {
    let mtu = format!("lower the MTU with `ip link set {device} mtu 3000`");
    match (driver, errno) {
        (_, libc::EOPNOTSUPP) if driver != "gve" => None,
        ("ena" | "gve", _) => Some(format!(
            "{driver} needs half of its queues free and a small MTU: see `ethtool -l {device}`, \
             halve them with `ethtool -L`, and {mtu}"
        )),
        ("veth", libc::ERANGE) => Some("give both ends of the pair the same MTU".into()),
        ("veth", libc::ENOSPC) => Some("give both ends of the pair as many queues".into()),
        (_, libc::ERANGE | libc::EINVAL) => Some(format!("if it uses jumbo frames, {mtu}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cloud_drivers_get_their_own_advice() {
        let advice = super::advice("ena", "ens5", libc::EINVAL).unwrap();
        assert!(advice.contains("half of its queues") && advice.contains("ens5 mtu"), "{advice}");
        assert_eq!(super::advice("e1000", "eth0", libc::EOPNOTSUPP), None);
    }
}
