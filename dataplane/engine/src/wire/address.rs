//! What lets one piece of code serve IPv4 and IPv6 at no cost.

use std::any::Any;
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub trait Address: Copy + Eq + Debug + Into<IpAddr> + Send + Sync + 'static {
    const V4: bool;
    /// The family's position in arrays that have an element for each.
    const FAMILY: usize = !Self::V4 as usize;
    const LEN: usize = if Self::V4 { 4 } else { 16 };
    const UNSPECIFIED: Self;

    /// The address at the start of `bytes`.
    fn read(bytes: &[u8]) -> Self;

    fn bytes(self) -> impl AsRef<[u8]>;

    fn from_ip(address: IpAddr) -> Option<Self>;

    /// The bytes as little-endian words, padded with zeros.
    fn to_words(self) -> [u64; 2];

    fn from_words(words: [u64; 2]) -> Self;

    #[inline(always)]
    fn write(self, target: &mut [u8]) {
        target[..Self::LEN].copy_from_slice(self.bytes().as_ref());
    }
}

/// An `Option` that is no larger than an address, and so is read with one load. The
/// unspecified address stands for none.
#[derive(Clone, Copy)]
pub struct MaybeAddress<A>(A);

impl<A: Address> MaybeAddress<A> {
    #[inline(always)]
    pub fn get(self) -> Option<A> {
        let [low, high] = self.0.to_words();
        (low | high != 0).then_some(self.0)
    }
}

impl<A: Address> From<Option<A>> for MaybeAddress<A> {
    #[inline(always)]
    fn from(address: Option<A>) -> Self {
        Self(address.unwrap_or(A::UNSPECIFIED))
    }
}

impl<A: Address> Default for MaybeAddress<A> {
    fn default() -> Self {
        Self(A::UNSPECIFIED)
    }
}

impl Address for Ipv4Addr {
    const V4: bool = true;
    const UNSPECIFIED: Self = Self::UNSPECIFIED;

    #[inline(always)]
    fn read(bytes: &[u8]) -> Self {
        Self::from(super::array::<4>(bytes, 0))
    }

    #[inline(always)]
    fn bytes(self) -> impl AsRef<[u8]> {
        self.octets()
    }

    #[inline(always)]
    fn from_ip(address: IpAddr) -> Option<Self> {
        if let IpAddr::V4(address) = address { Some(address) } else { None }
    }

    #[inline(always)]
    fn to_words(self) -> [u64; 2] {
        [u32::from_le_bytes(self.octets()).into(), 0]
    }

    #[inline(always)]
    fn from_words(words: [u64; 2]) -> Self {
        Self::from((words[0] as u32).to_le_bytes())
    }
}

impl Address for Ipv6Addr {
    const V4: bool = false;
    const UNSPECIFIED: Self = Self::UNSPECIFIED;

    #[inline(always)]
    fn read(bytes: &[u8]) -> Self {
        Self::from(super::array::<16>(bytes, 0))
    }

    #[inline(always)]
    fn bytes(self) -> impl AsRef<[u8]> {
        self.octets()
    }

    #[inline(always)]
    fn from_ip(address: IpAddr) -> Option<Self> {
        if let IpAddr::V6(address) = address { Some(address) } else { None }
    }

    #[inline(always)]
    fn to_words(self) -> [u64; 2] {
        let bits = u128::from_le_bytes(self.octets());
        [bits as u64, (bits >> 64) as u64]
    }

    #[inline(always)]
    fn from_words([low, high]: [u64; 2]) -> Self {
        Self::from((u128::from(low) | u128::from(high) << 64).to_le_bytes())
    }
}

/// Runs `$body` with `$name` bound to the `Ipv4Addr` or `Ipv6Addr` inside an `IpAddr`.
macro_rules! with_family {
    ($address:expr, |$name:ident| $body:expr) => {
        match $address {
            std::net::IpAddr::V4($name) => $body,
            std::net::IpAddr::V6($name) => $body,
        }
    };
}
pub(crate) use with_family;

/// [`Address::FAMILY`] of either kind of address.
pub fn family(address: IpAddr) -> usize {
    address.is_ipv6().into()
}

/// Of a generic type's two instances, the one of type `T`. The choice is made at compile time.
#[inline(always)]
pub fn of_family<'a, T: Any>(v4: &'a impl Any, v6: &'a impl Any) -> &'a T {
    let (v4, v6): (&dyn Any, &dyn Any) = (v4, v6);
    v4.downcast_ref().or(v6.downcast_ref()).expect("there are two address families")
}

/// Whether the address can be one host's, so that it may be answered or announced.
#[inline]
pub fn is_unicast(address: IpAddr) -> bool {
    !(address.is_unspecified()
        || address.is_loopback()
        || address.is_multicast()
        || address == Ipv4Addr::BROADCAST)
}
