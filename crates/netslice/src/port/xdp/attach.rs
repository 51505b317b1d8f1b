//! Getting a device's frames to AF_XDP: attaching our program or joining another's, and turning off
//! the offloads that XDP cannot cope with.

use super::{Xdp, retry_while};
use crate::base::error::{OrExplain, describe};
use crate::port::classifier::Extras;
use crate::port::drivers;
use crate::port::features::{ReceiveOffload, TurnedOff};
use crate::port::intake::Scope;
use crate::port::spec::{Kind, XdpMode};
use crate::sys::bpf::{self, Hook, SocketMap};
use crate::sys::{errno, netlink::Netlink};
use crate::{Error, ErrorKind, Result};
use std::io;

impl Xdp {
    /// Attaches the program, in native mode if possible. It is never replaced while we run.
    pub(super) fn attach_program(&mut self, stamps: bool) -> Result<()> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        self.await_free_hook(&mut netlink)?;
        // The queues that virtio-net adds for a program cannot be sent on.
        (_, self.transmit_queues) = self.device.queues();
        if !self.generic {
            let features = if self.intake.receives() { self.facts.features } else { None };
            let extras = Extras::offered(features.unwrap_or_default(), stamps);
            match self.attach_in_mode(&mut netlink, extras)? {
                None => {
                    self.warn_of_reset();
                    return Ok(());
                }
                Some(refusal) if !self.intake.receives() => return Err(refusal),
                Some(refusal) => self.give_up_native(refusal)?,
            }
        }
        self.classifier.give_up_flows("generic XDP does not keep a queue's frames in order");
        // Generic XDP sees super-frames whole, which a program can take since Linux 5.18.
        self.multi_buffer |= self.facts.kernel >= (5, 18, 0);
        let extras = Extras { stamps, ..Extras::default() };
        self.attach_in_mode(&mut netlink, extras)?.map_or(Ok(()), Err)
    }

    /// Only `xdp:` without a mode goes on in generic mode. A bare name does better with AF_PACKET.
    pub(super) fn give_up_native(&mut self, why: Error) -> Result<()> {
        match (self.spec.kind, self.spec.mode) {
            (Kind::Xdp, Some(XdpMode::Generic)) => {}
            (Kind::Xdp, None) => {
                self.notes.push(format!("native XDP passed over: {}", why.explanation()));
            }
            _ => return Err(why),
        }
        self.generic = true;
        Ok(())
    }

    fn warn_of_reset(&mut self) {
        if drivers::resets_link_for_xdp(&self.device.driver) {
            let name = &self.device.link.name;
            self.notes.push(format!(
                "XDP resets the link of {name}, now and at the exit; packet:{name} does not"
            ));
        }
    }

    /// Opens the pinned map of `map=`, and goes by the mode of the program that is attached.
    pub(super) fn join_program(&mut self) -> Result<()> {
        let Xdp { spec, device, .. } = &*self;
        let Some(path) = &spec.map else { return Ok(()) };
        let shown = path.display();
        if self.intake.scope == Scope::Everything {
            return Err(Error::new(spec, "another program could send frames around the stage")
                .with_kind(ErrorKind::Unsupported)
                .fix("leave out map=, or host:"));
        }
        let (map, entries) = SocketMap::open_pinned(path).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => Error::new(spec, format!("{shown} is not an XSKMAP"))
                .fix("name the map that the program passes to bpf_redirect_map"),
            _ => Error::io(spec, format!("open the pinned map {shown}"), &error)
                .fix("pin the program's XSKMAP in a BPF file system, and make it writable for us"),
        })?;
        if device.link.xdp_program.is_none() && self.intake.receives() {
            let cause = format!("{} has no XDP program, so nothing would arrive", device.link.name);
            return Err(Error::new(spec, cause).fix("attach the program first, or leave out map="));
        }
        let is_generic = device.link.xdp_is_generic;
        if spec.mode.is_some_and(|mode| (mode == XdpMode::Generic) != is_generic) {
            let mode = if is_generic { "generic" } else { "native" };
            let cause = format!("the device's XDP program runs in {mode} mode");
            return Err(Error::new(spec, cause).fix("leave out mode="));
        }
        if device.link.xdp_program.is_none() {
            self.give_up_zero_copy(Error::new(spec, "the device has no XDP program"))?;
        }
        if !self.intake.receives() {
            return Ok(());
        }
        self.generic = is_generic;
        self.multi_buffer |= is_generic;
        self.receive_queues = entries as usize;
        if self.receive_queues < self.device.queues().0 {
            self.notes.push(format!("the map has room only for the first {entries} queues"));
        }
        self.pinned_map = Some(map);
        Ok(())
    }

    /// XDP does not see a tag that the NIC has stripped, unless our program puts it back.
    ///
    /// This must come before the sockets are bound, since mlx5 does not change a zero-copy queue.
    pub(super) fn keep_vlan_tags(&mut self) -> Result<()> {
        if self.device.is_virtual() || self.classifier.extras().vlan_tag.is_some() {
            return Ok(());
        }
        let name = &self.device.link.name;
        let turned_off = TurnedOff::on(&self.device, ReceiveOffload::VLAN_STRIPPING);
        self.turned_off.extend(turned_off.map_err(|error| {
            Error::io(&self.spec, "turn rxvlan off, without which XDP loses VLAN tags", &error)
                .fix(format!("run `ethtool -K {name} rxvlan off` first, or {}", self.use_packet()))
        })?);
        Ok(())
    }

    /// Generic XDP keeps GRO off on its own device, but not on the NICs under that.
    pub(super) fn prevent_super_frames(&mut self) {
        if self.device.is_virtual() {
            let without_gro = |nic| TurnedOff::on(nic, ReceiveOffload::GRO).ok().flatten();
            self.turned_off.extend(self.device.nics().into_iter().filter_map(without_gro));
        }
        let longest = self.facts.chunks(false).longest_frame();
        self.notes.push(format!("frames over {longest} bytes need Linux 6.6"));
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
            .fix(format!("stop its owner, give its XSKMAP as map=, or {}", self.use_packet()))
        })
    }

    /// Fails if no mode could work, and returns the refusal if only this one does not.
    fn attach_in_mode(&mut self, netlink: &mut Netlink, extras: Extras) -> Result<Option<Error>> {
        let spec = &self.spec;
        let link = &self.device.link;
        let hook = Hook::Xdp { generic: self.generic, multi_buffer: self.multi_buffer };
        let loaded = self.classifier.load_xdp(hook, link.allocated_queues.max(1), extras);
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
        _ if drivers::needs_spare_queues(driver) => Some(format!(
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
