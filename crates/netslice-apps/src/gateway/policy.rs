//! The security policy database (SPD): finds the tunnel for a local and a remote address.

use super::Tunnel;
use hashbrown::HashMap;
use netslice::wire::Prefix;
use std::net::IpAddr;
use std::sync::Arc;

/// A local and a remote address, in that order. An IPv4 address is in the high bits, so that one
/// prefix mask serves both families.
#[derive(Clone, Copy)]
pub struct AddressPair {
    pub ipv6: bool,
    pub bits: [u128; 2],
}

impl AddressPair {
    pub fn new(local: IpAddr, remote: IpAddr) -> Self {
        let bits = |address| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
            IpAddr::V6(address) => address.to_bits(),
        };
        AddressPair { ipv6: local.is_ipv6(), bits: [local, remote].map(bits) }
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

fn mask(len: u8) -> u128 {
    !u128::MAX.checked_shr(len.into()).unwrap_or(0)
}

/// The result of a lookup. It doubles as a one-entry flow cache.
#[derive(Clone, Copy)]
pub struct PolicyMatch {
    /// The tunnel's mark.
    pub mark: u32,
    ends: AddressPair,
    /// Any pair that equals `ends` under these masks has the same tunnel.
    masks: [u128; 2],
}

impl PolicyMatch {
    /// A match for a tunnel that a route has chosen, if its selectors allow `ends`.
    pub fn within(mark: u32, tunnel: &Tunnel, ends: AddressPair) -> Option<Self> {
        let [local, remote] = ends.addresses();
        let local_net = tunnel.local_nets.iter().find(|net| net.contains(local))?;
        let remote_net = tunnel.remote_nets.iter().find(|net| net.contains(remote))?;
        Some(PolicyMatch { mark, ends, masks: [local_net.bits(), remote_net.bits()].map(mask) })
    }

    pub fn of_pair(mark: u32, ends: AddressPair) -> Self {
        PolicyMatch { mark, ends, masks: [u128::MAX; 2] }
    }

    /// Whether a lookup of this pair would give the same tunnel.
    #[inline(always)]
    pub fn covers(&self, AddressPair { ipv6, bits }: AddressPair) -> bool {
        let differs = |end: usize| (bits[end] ^ self.ends.bits[end]) & self.masks[end];
        ipv6 == self.ends.ipv6 && (differs(0) | differs(1)) == 0
    }
}

/// The tunnels that have one remote network.
#[derive(Default)]
struct RemoteNet {
    /// Each tunnel with its mark, in the order of the site file.
    tunnels: Vec<(u32, Arc<Tunnel>)>,
    /// Whether a longer remote prefix lies within this one.
    has_another_within: bool,
}

/// A hash table of remote networks, which is searched once for each prefix length.
#[derive(Default)]
pub struct PolicyTable {
    nets: HashMap<Prefix, RemoteNet>,
    /// The prefix lengths in `nets`, longest first.
    lengths: Vec<u8>,
}

impl PolicyTable {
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
        PolicyTable { nets, lengths }
    }

    pub fn is_empty(&self) -> bool {
        self.nets.is_empty()
    }

    /// The tunnel with the longest remote network that matches, among those whose local networks
    /// match.
    #[inline(never)]
    pub fn lookup(&self, ends: AddressPair) -> Option<PolicyMatch> {
        let [local, remote] = ends.addresses();
        for &len in &self.lengths {
            let Some(net) = Prefix::new(remote, len).and_then(|net| self.nets.get(&net)) else {
                continue;
            };
            for (rank, (mark, tunnel)) in net.tunnels.iter().enumerate() {
                let Some(local_net) = tunnel.local_nets.iter().find(|net| net.contains(local))
                else {
                    continue;
                };
                // The match covers both whole prefixes only if no other tunnel could win within
                // them.
                let is_alone = rank == 0 && !net.has_another_within;
                let masks =
                    if is_alone { [local_net.bits(), len].map(mask) } else { [u128::MAX; 2] };
                return Some(PolicyMatch { mark: *mark, ends, masks });
            }
        }
        None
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

    fn all_pairs() -> impl Iterator<Item = [IpAddr; 2]> {
        (0..=255u8).map(|both| [both >> 4, both & 15].map(address))
    }

    fn linear_search(nets: &[[Prefix; 2]], local: IpAddr, remote: IpAddr) -> Option<u32> {
        let matching = (0..)
            .zip(nets)
            .filter(|(_, [ours, theirs])| ours.contains(local) && theirs.contains(remote));
        let best =
            matching.min_by_key(|(mark, [_, theirs])| (std::cmp::Reverse(theirs.bits()), *mark));
        best.map(|(mark, _)| mark)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 64,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_match_agrees_with_a_linear_search_for_every_pair_that_it_covers(
            nets in prop::collection::vec([(0..16u8, 24..=28u8), (0..16u8, 24..=28u8)], 1..6),
        ) {
            let key = PrivateKey::generate().unwrap();
            let keying = Keying::Negotiated(Negotiated::new(key.clone(), key.public()));
            let prefix = |(at, len)| Prefix::new(address(at), len).unwrap();
            let nets: Vec<_> = nets.iter().map(|both| both.map(prefix)).collect();
            let tunnel = |&[local, remote]: &[Prefix; 2]| {
                Arc::new(Tunnel::new("", vec![local], vec![remote], keying.clone()))
            };
            let tunnels: Vec<_> = nets.iter().map(tunnel).collect();
            let policy = PolicyTable::new((0..).zip(&tunnels));
            for [local, remote] in all_pairs() {
                let expected = linear_search(&nets, local, remote);
                let matched = policy.lookup(AddressPair::new(local, remote));
                prop_assert_eq!(matched.map(|matched| matched.mark), expected);
                let Some(matched) = matched else { continue };
                for [local, remote] in all_pairs() {
                    if matched.covers(AddressPair::new(local, remote)) {
                        prop_assert_eq!(linear_search(&nets, local, remote), expected);
                    }
                }
            }
        }
    }
}
