//! The Internet checksum (RFC 1071) and its incremental update (RFC 1624).
//!
//! A *sum* here is the ones' complement sum of big-endian 16-bit words. A *checksum* is the
//! complement of a sum, as it stands in a header.

/// The sum of `bytes`. An odd last byte is padded with zero.
#[inline]
pub fn sum(bytes: &[u8]) -> u16 {
    // Byte order commutes with the sum (RFC 1071 §2B), so add native words and swap once.
    let wide = if bytes.len() < 2 * BLOCK { add_words(bytes) } else { add_long(bytes) };
    u16::from_be(fold(wide))
}

/// Adds two sums.
#[inline]
pub fn add(left: u16, right: u16) -> u16 {
    let (sum, carry) = left.overflowing_add(right);
    sum + u16::from(carry)
}

/// The checksum after data with the sum `old` was replaced by data with the sum `new`.
#[inline]
pub fn update(checksum: u16, old: u16, new: u16) -> u16 {
    !add(add(!checksum, !old), new)
}

/// The sum of the pseudo-header for two IPv4 or two IPv6 addresses.
#[inline]
pub fn pseudo_header(source: &[u8], destination: &[u8], protocol: u8, len: usize) -> u16 {
    let addresses = u16::from_be(fold(add_words(source) + add_words(destination)));
    fold(u64::from(addresses) + u64::from(protocol) + len as u64)
}

/// UDP reserves zero for "no checksum" (RFC 768), so it sends the other ones' complement zero.
#[inline]
pub fn nonzero(checksum: u16) -> u16 {
    if checksum == 0 { 0xffff } else { checksum }
}

const BLOCK: usize = 64;

/// The sum of words that were added as plain numbers, 16 or 32 bits at a time.
#[inline]
pub fn fold(wide: u64) -> u16 {
    let (sum, carry) = (wide as u32).overflowing_add((wide >> 32) as u32);
    let sum = sum + u32::from(carry);
    add(sum as u16, (sum >> 16) as u16)
}

#[inline]
fn add_words(bytes: &[u8]) -> u64 {
    let (words, tail) = bytes.as_chunks::<4>();
    let last = match *tail {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    };
    let widen = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(widen).sum::<u64>() + widen(&last)
}

/// Sums in independent lanes with no carry between them. The compiler vectorises that with the
/// instruction set of the function into which this is inlined.
#[inline(always)]
fn add_blocks(bytes: &[u8]) -> u64 {
    let (blocks, tail) = bytes.as_chunks::<BLOCK>();
    let mut lanes = [0u64; BLOCK / 8];
    for block in blocks {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks::<8>().0) {
            let word = u64::from_ne_bytes(*word);
            *lane += (word & 0xffff_ffff) + (word >> 32);
        }
    }
    lanes.iter().sum::<u64>() + add_words(tail)
}

#[allow(unsafe_code)]
fn add_long(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(bytes: &[u8]) -> u64 {
            add_blocks(bytes)
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(bytes) };
    }
    add_blocks(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naive(bytes: &[u8]) -> u16 {
        let word = |pair: &[u8]| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
        bytes.chunks(2).map(word).fold(0, add)
    }

    #[test]
    fn sums_match_the_examples_in_the_rfcs() {
        assert_eq!(sum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), 0xddf2); // 1071 §3
        assert_eq!(update(0xdd2f, 0x5555, 0x3285), 0x0000); // 1624 §4
    }

    #[test]
    fn every_kernel_agrees_with_a_naive_sum_at_every_length_and_alignment() {
        let noise: Vec<u8> =
            (0..70_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for data in [noise, vec![0xff; 70_000]] {
            for len in (0..600).chain([1499, 9000, 65_535]) {
                let bytes = &data[len % 7..][..len];
                assert_eq!(sum(bytes), naive(bytes), "{len} bytes");
                assert_eq!(u16::from_be(fold(add_blocks(bytes))), naive(bytes), "{len} bytes");
            }
        }
    }
}
