//! Views of single headers. The length is checked once, by `view`, so accessors cannot fail.
//!
//! These setters write one field and nothing else. To keep checksums right, use
//! [`Packet`](crate::Packet).

/// Declares a header from its fields in wire order: `getter, setter: stored type => value type`.
macro_rules! header {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident, $setter:ident: $stored:ty => $value:ty;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Unaligned)]
        #[derive(zerocopy::KnownLayout, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $($field: $stored,)*
        }

        impl $name {
            /// Bytes on the wire, without options.
            pub const LEN: usize = size_of::<Self>();

            /// The header at the start of `bytes`, if they are long enough.
            #[inline]
            pub fn view(bytes: &[u8]) -> Option<&Self> {
                Some(zerocopy::FromBytes::ref_from_prefix(bytes).ok()?.0)
            }

            /// Like [`view`](Self::view), for editing in place.
            #[inline]
            pub fn view_mut(bytes: &mut [u8]) -> Option<&mut Self> {
                Some(zerocopy::FromBytes::mut_from_prefix(bytes).ok()?.0)
            }

            /// The header as it stands on the wire.
            #[inline]
            pub fn bytes(&self) -> &[u8] {
                zerocopy::IntoBytes::as_bytes(self)
            }

            $(
                $(#[$field_doc])*
                #[inline]
                pub fn $field(&self) -> $value {
                    self.$field.into()
                }

                #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
                #[inline]
                pub fn $setter(&mut self, value: $value) -> &mut Self {
                    self.$field = Stored::store(value);
                    self
                }
            )*
        }
    };
}

mod link;
mod network;
mod transport;

pub use link::{Arp, Ethernet, Vlan};
pub use network::{Ipv4, Ipv6};
pub use transport::{Icmp, Tcp, Udp};

use crate::Mac;
use std::net::{Ipv4Addr, Ipv6Addr};
use zerocopy::network_endian::{U16, U32};

/// The wire form of a field's value.
trait Stored<Value> {
    fn store(value: Value) -> Self;
}

macro_rules! stored {
    ($($value:ty => $stored:ty: $convert:expr;)*) => {$(
        impl Stored<$value> for $stored {
            #[inline]
            fn store(value: $value) -> Self {
                $convert(value)
            }
        }
    )*};
}

stored! {
    u8 => u8: u8::from;
    u16 => U16: U16::new;
    u32 => U32: U32::new;
    Mac => [u8; 6]: <[u8; 6]>::from;
    Ipv4Addr => [u8; 4]: |address: Ipv4Addr| address.octets();
    Ipv6Addr => [u8; 16]: |address: Ipv6Addr| address.octets();
}
