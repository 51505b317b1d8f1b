//! The way back to the kernel for frames that a port has taken.
//!
//! They are written to a TAP, whose TCX program makes them arrive on the port's own device. They
//! carry a mark by which the port's classifier lets them pass this time.

use super::classifier::{Classifier, Take};
use super::{Device, Host, Intake, PortSpec, virtio};
use crate::base::error::OrExplain;
use crate::sys::{bpf::Hook, netlink::Netlink, tap::Tap};
use crate::{Frame, Result};
use std::io;

/// The receive path of one device. All threads share it.
#[derive(Debug)]
pub struct HandBack {
    _redirect: Classifier,
    tap: Tap,
}

impl HandBack {
    pub fn open(spec: &PortSpec, wire: &Device, host: &Host) -> Result<Self> {
        let (tap, name) = Tap::open("handback%d", false).or_explain(spec, "open a TAP device")?;
        let redirect = redirect_input(spec, &name, Take::ArriveOn(wire.link.index), host)?;
        Ok(HandBack { _redirect: redirect, tap })
    }

    /// The kernel processes the frame within this call, so it never has to wait.
    pub fn write(&self, frame: &Frame) -> io::Result<()> {
        self.tap.write(virtio::header(frame), frame)
    }
}

/// Brings up the new TAP called `name`, with a program that does `take` to all that is written to it.
pub fn redirect_input(spec: &PortSpec, name: &str, take: Take, host: &Host) -> Result<Classifier> {
    let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
    // Nothing reads the TAP, so the host has to keep silent on it.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
    let link = netlink.link_named(name).or_explain(spec, "find its TAP device")?;
    let mut redirect = Classifier::new(&Intake::everything(), &link, host);
    redirect.attach_tcx(spec, Hook::TcxIngress, take)?;
    netlink.bring_up(link.index, Some(1), None).or_explain(spec, "bring its TAP device up")?;
    Ok(redirect)
}
