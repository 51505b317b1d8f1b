//! TCP options (RFC 9293 §3.2, RFC 7323, RFC 2018).

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK_PERMITTED: u8 = 4;
const TIMESTAMPS: u8 = 8;

/// One option of a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TcpOption<'header> {
    /// The maximum segment size.
    Mss(u16),
    /// The number of bits by which the sender's window is to be shifted.
    WindowScale(u8),
    /// The sender takes selective acknowledgments.
    SackPermitted,
    /// The sender's clock, and the last reading that it has seen of the receiver's.
    Timestamps(u32, u32),
    /// Any other option, as its kind and the data after its length.
    Other(u8, &'header [u8]),
}

impl<'header> TcpOption<'header> {
    /// The most bytes of options in one header.
    pub const MAX_LEN: usize = 40;

    fn parse(kind: u8, data: &'header [u8]) -> Self {
        match (kind, data) {
            (MSS, &[high, low]) => TcpOption::Mss(u16::from_be_bytes([high, low])),
            (WINDOW_SCALE, &[shift]) => TcpOption::WindowScale(shift),
            (SACK_PERMITTED, []) => TcpOption::SackPermitted,
            (TIMESTAMPS, &[a, b, c, d, e, f, g, h]) => TcpOption::Timestamps(
                u32::from_be_bytes([a, b, c, d]),
                u32::from_be_bytes([e, f, g, h]),
            ),
            _ => TcpOption::Other(kind, data),
        }
    }

    /// Writes the option at the start of `out`. Returns its length, or `None` if it does not fit.
    fn write(self, out: &mut [u8]) -> Option<usize> {
        let (kind, data): (u8, &[u8]) = match self {
            TcpOption::Mss(size) => (MSS, &size.to_be_bytes()),
            TcpOption::WindowScale(shift) => (WINDOW_SCALE, &[shift]),
            TcpOption::SackPermitted => (SACK_PERMITTED, &[]),
            TcpOption::Timestamps(value, echo) => {
                (TIMESTAMPS, &(u64::from(value) << 32 | u64::from(echo)).to_be_bytes())
            }
            TcpOption::Other(kind, data) => (kind, data),
        };
        let len = 2 + data.len();
        let (head, rest) = out.get_mut(..len)?.split_at_mut(2);
        head.copy_from_slice(&[kind, len as u8]);
        rest.copy_from_slice(data);
        Some(len)
    }

    /// Writes `options` into `out`, and pads them to whole words. Returns `None` if they do not fit.
    pub fn write_all<'out>(
        options: &[Self],
        out: &'out mut [u8; TcpOption::MAX_LEN],
    ) -> Option<&'out [u8]> {
        out.fill(END);
        let mut len = 0;
        for option in options {
            len += option.write(&mut out[len..])?;
        }
        Some(&out[..len.next_multiple_of(4)])
    }
}

/// The options of a TCP header, without padding. They end before one whose length is impossible.
#[derive(Clone, Debug)]
pub struct TcpOptions<'header> {
    rest: &'header [u8],
}

impl<'header> TcpOptions<'header> {
    pub(crate) fn new(bytes: &'header [u8]) -> Self {
        TcpOptions { rest: bytes }
    }

    /// How many bytes of the header follow the option that was returned last.
    pub(crate) fn remaining_len(&self) -> usize {
        self.rest.len()
    }
}

impl<'header> Iterator for TcpOptions<'header> {
    type Item = TcpOption<'header>;

    fn next(&mut self) -> Option<Self::Item> {
        while let [NO_OPERATION, rest @ ..] = self.rest {
            self.rest = rest;
        }
        let &[kind @ 2..=255, len @ 2..=255, ..] = self.rest else { return None };
        let (option, rest) = self.rest.split_at_checked(len.into())?;
        self.rest = rest;
        Some(TcpOption::parse(kind, &option[2..]))
    }
}
