//! Which tunnel carries what goes between two addresses.

use super::Tunnel;
use hashbrown::HashMap;
use netslice::wire::Prefix;
use std::net::IpAddr;
use std::sync::Arc;

/// A local and a remote address. Those of IPv4 are in the high bits.
#[derive(Clone, Copy)]
pub struct Ends {
    pub ipv6: bool,
    pub bits: [u128; 2],
}

impl Ends {
    pub fn new(local: IpAddr, remote: IpAddr) -> Self {
        let bits = |address| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
            IpAddr::V6(address) => address.to_bits(),
        };
        Ends { ipv6: local.is_ipv6(), bits: [local, remote].map(bits) }
    }

    fn addresses(self) -> [IpAddr; 2] {
        self.bits.map(|bits| {
            if self.ipv6 {
                IpAddr::V6(bits.into())
            } else {
                IpAddr::V4(((bits >> 96) as u32).into())
            }
        })
    }
}

/// A tunnel's mark, with other ends that are sure to have the same.
#[derive(Clone, Copy)]
pub struct Choice {
    pub mark: u32,
    ends: Ends,
    masks: [u128; 2],
}

impl Choice {
    #[inline(always)]
    pub fn holds_for(&self, Ends { ipv6, bits }: Ends) -> bool {
        let differs = |end: usize| (bits[end] ^ self.ends.bits[end]) & self.masks[end];
        ipv6 == self.ends.ipv6 && differs(0) | differs(1) == 0
    }
}

#[derive(Default)]
struct RemoteNet {
    /// In the order of the file.
    tunnels: Vec<(u32, Arc<Tunnel>)>,
    has_another_within: bool,
}

#[derive(Default)]
pub struct Policy {
    nets: HashMap<Prefix, RemoteNet>,
    /// Those that the networks have, longest first.
    lengths: Vec<u8>,
}

impl Policy {
    pub fn new<'a>(tunnels: impl Iterator<Item = (u32, &'a Arc<Tunnel>)>) -> Self {
        let mut nets = HashMap::<_, RemoteNet>::new();
        for (mark, tunnel) in tunnels {
            for &net in &tunnel.remote_nets {
                nets.entry(net).or_default().tunnels.push((mark, Arc::clone(tunnel)));
            }
        }
        let all: Vec<_> = nets.keys().copied().collect();
        let lengths = (0..=128).rev().filter(|&len| all.iter().any(|net| net.bits() == len));
        let lengths: Vec<_> = lengths.collect();
        for net in all {
            let shorter = lengths.iter().filter(|&&len| len < net.bits());
            for outer in shorter.filter_map(|&len| Prefix::new(net.network(), len)) {
                nets.entry(outer).and_modify(|outer| outer.has_another_within = true);
            }
        }
        Policy { nets, lengths }
    }

    /// The longest remote network wins.
    #[inline(never)]
    pub fn choose(&self, ends: Ends) -> Option<Choice> {
        let [local, remote] = ends.addresses();
        self.lengths.iter().find_map(|&len| {
            let net = self.nets.get(&Prefix::new(remote, len)?)?;
            net.tunnels.iter().enumerate().find_map(|(rank, (mark, tunnel))| {
                let near = tunnel.local_nets.iter().find(|near| near.contains(local))?;
                let is_alone = rank == 0 && !net.has_another_within;
                let mask = |len: u8| !u128::MAX.checked_shr(len.into()).unwrap_or(0);
                let masks = if is_alone { [near.bits(), len].map(mask) } else { [u128::MAX; 2] };
                Some(Choice { mark: *mark, ends, masks })
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::{Keying, Negotiated, PrivateKey};
    use proptest::prelude::*;

    fn address(bits: u8) -> IpAddr {
        [198, 18, 0, bits << 4].into()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 64,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_choice_agrees_with_a_plain_search_wherever_it_holds(
            nets in prop::collection::vec([(0..16u8, 24..=28u8), (0..16u8, 24..=28u8)], 1..6),
        ) {
            let key = PrivateKey::generate().unwrap();
            let keying = Keying::Negotiated(Negotiated::new(key.clone(), key.public()));
            let nets: Vec<_> = nets.iter().map(|both| both.map(|(at, len)| Prefix::new(address(at), len).unwrap())).collect();
            let tunnels: Vec<_> = nets.iter().map(|&[local, remote]| Tunnel::new("", vec![local], vec![remote], keying.clone()).into()).collect();
            let policy = Policy::new((0..).zip(&tunnels));
            let all = || (0..=255u8).map(|both| [both >> 4, both & 15].map(address));
            let search = |[local, remote]: [IpAddr; 2]| {
                let fitting = (0..).zip(&nets).filter(|(_, it)| it[0].contains(local) && it[1].contains(remote));
                fitting.min_by_key(|(mark, it)| (!it[1].bits(), *mark)).map(|(mark, _)| mark)
            };
            for ends in all() {
                let choice = policy.choose(Ends::new(ends[0], ends[1]));
                prop_assert_eq!(choice.map(|it| it.mark), search(ends));
                for other in all().filter(|it| choice.is_some_and(|choice| choice.holds_for(Ends::new(it[0], it[1])))) {
                    prop_assert_eq!(search(other), search(ends));
                }
            }
        }
    }
}
