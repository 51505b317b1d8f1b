//! What following the host's policy needs besides, for a stage that translates addresses.

use crate::common::routing::policy::Devices;
use netslice::kernel::TranslationGuard;
use netslice::kernel::policy::IpsecPolicy;
use netslice::wire::Prefix;
use std::net::{IpAddr, Ipv4Addr};

/// The indices of the inside devices, and those of the outside ones.
type Sides = [Vec<u32>; 2];

/// The kernel's rules may send a packet that we have handed back to the outside after all.
#[derive(Default)]
pub struct Guard(Option<(Sides, TranslationGuard)>);

impl Guard {
    /// Keeps a [`TranslationGuard`] for as long as the kernel forwards IPv4 from the inside. If there
    /// can be none, `devices` is changed so that no IPv4 is handed back.
    pub fn update(&mut self, devices: &mut Devices, outside: usize) {
        let outside_port = Devices::of_port(outside) as usize;
        let mut sides = Sides::default();
        let mut forwards = false;
        for (number, (info, settings)) in devices.infos.iter().zip(&devices.settings).enumerate() {
            let is_outside =
                number == outside_port || settings.macvlan.is_some_and(|(port, _)| port == outside);
            sides[usize::from(is_outside)].extend(Some(info.index).filter(|&index| index != 0));
            forwards |= settings.forwards[0] && !is_outside;
        }
        if forwards && self.0.as_ref().is_some_and(|(guarded, _)| *guarded == sides) {
            return;
        }
        self.0 = None;
        if !forwards {
            return;
        }
        let Some(first_outside) = sides[1].first() else { return };
        let name = format!("guard-{first_outside}-{}", std::process::id());
        match TranslationGuard::add(&name, &sides[0], &sides[1]) {
            Ok(guard) => self.0 = Some((sides, guard)),
            Err(error) => {
                log::warn!("IPv4 that needs the kernel is dropped: {error}");
                devices.settings.iter_mut().for_each(|settings| settings.forwards[0] = false);
            }
        }
    }
}

/// The kernel checks its IPsec policies again once it has translated a packet. So a selector that
/// covers one of the `outside` addresses stands for every inside host.
pub fn widen_selectors(policies: &mut Vec<IpsecPolicy>, outside: &[IpAddr]) {
    let anywhere = Prefix::new(Ipv4Addr::UNSPECIFIED.into(), 0);
    let Some(anywhere) = anywhere else { return };
    let covers = |end: Prefix| {
        end != anywhere && outside.iter().any(|&address| address.is_ipv4() && end.contains(address))
    };
    for policy in policies.clone() {
        let (mut from_any, mut to_any) = (policy.clone(), policy.clone());
        (from_any.source, to_any.destination) = (anywhere, anywhere);
        policies.extend(covers(policy.source).then_some(from_any));
        policies.extend(covers(policy.destination).then_some(to_any));
    }
}
