//! Moving buckets so that the replicas of a stage have equal loads.

use crate::Bucket;
use crate::graph::BucketOwners;

/// A replica that is within this of the mean is left alone, so that few buckets move.
const TOLERANCE: f64 = 1.03;

/// The load of each replica: what its thread has besides, and that of its buckets.
pub fn loads(owners: &BucketOwners, buckets: &[f64], besides: &[f64]) -> Vec<f64> {
    let mut loads = besides.to_vec();
    for (&owner, load) in owners.iter().zip(buckets) {
        loads[usize::from(owner)] += load;
    }
    loads
}

/// Over and over, gives the lightest replica that bucket of the heaviest which evens the two out best.
/// A replica with a bucket that is heavier than the mean is left with just that.
pub fn balance(owners: &BucketOwners, buckets: &[f64], besides: &[f64]) -> BucketOwners {
    let mut owners = *owners;
    let mut loads = loads(&owners, buckets, besides);
    let enough = TOLERANCE * loads.iter().sum::<f64>() / loads.len() as f64;
    // The replicas that may still have a bucket to give.
    let mut givers: Vec<usize> = (0..loads.len()).collect();
    for _ in 0..4 * Bucket::COUNT {
        let by_load = |one: &usize, other: &usize| loads[*one].total_cmp(&loads[*other]);
        let heaviest = givers.iter().copied().max_by(by_load).filter(|&it| loads[it] > enough);
        let (Some(from), Some(to)) = (heaviest, (0..loads.len()).min_by(by_load)) else { break };
        let gap = loads[from] - loads[to];
        let helps = |&bucket: &usize| {
            usize::from(owners[bucket]) == from
                && buckets[bucket] > 0.0
                && buckets[bucket] < 0.99 * gap
        };
        let miss = |bucket: &usize| (buckets[*bucket] - gap / 2.0).abs();
        match (0..Bucket::COUNT)
            .filter(helps)
            .min_by(|one, other| miss(one).total_cmp(&miss(other)))
        {
            Some(bucket) => {
                owners[bucket] = to as u8;
                loads[from] -= buckets[bucket];
                loads[to] += buckets[bucket];
            }
            None => givers.retain(|&giver| giver != from),
        }
    }
    owners
}
