//! Turns a frame of any supported link layer into an Ethernet frame.

const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
/// Stand-ins for the addresses that a link layer does not record.
const DESTINATION: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];
const SOURCE: [u8; 6] = [0x02, 0, 0, 0, 0, 0xfe];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkType {
    Ethernet,
    /// Linux's "cooked" header, from `tcpdump -i any`.
    Cooked,
    CookedV2,
    /// BSD's loopback: an address family, then IP.
    Loopback,
    RawIp,
}

impl LinkType {
    pub const SUPPORTED: &str = "Ethernet, Linux cooked, BSD loopback or raw IP";

    /// `number` is from the registry of link types, perhaps with flags in its upper half.
    pub fn from_number(number: u32) -> Option<Self> {
        match number & 0xffff {
            1 => Some(Self::Ethernet),
            113 => Some(Self::Cooked),
            276 => Some(Self::CookedV2),
            0 | 108 => Some(Self::Loopback),
            12 | 14 | 101 | 228 | 229 => Some(Self::RawIp),
            _ => None,
        }
    }

    /// A frame that ends inside its link header gives an empty one.
    pub fn to_ethernet(self, frame: &[u8]) -> Vec<u8> {
        let header_length = match self {
            Self::Ethernet => return frame.to_vec(),
            Self::Cooked => 16,
            Self::CookedV2 => 20,
            Self::Loopback => 4,
            Self::RawIp => 0,
        };
        let Some((header, payload)) = frame.split_at_checked(header_length) else {
            return Vec::new();
        };
        let (source, ether_type) = match self {
            Self::Cooked => (sender(header[5], &header[6..12]), &header[14..16]),
            Self::CookedV2 => (sender(header[11], &header[12..18]), &header[..2]),
            _ if payload.first().is_some_and(|byte| byte >> 4 == 6) => (&SOURCE[..], &IPV6[..]),
            _ => (&SOURCE[..], &IPV4[..]),
        };
        [&DESTINATION, source, ether_type, payload].concat()
    }
}

fn sender(address_length: u8, address: &[u8]) -> &[u8] {
    if address_length == 6 && address != [0; 6] { address } else { &SOURCE }
}

/// Whether `frame` reaches past its ports, and past TCP's flags or SCTP's first chunk type.
pub fn has_headers(frame: &[u8]) -> bool {
    const TRANSPORT_BYTES: usize = 14;
    let mut rest = frame.get(12..).unwrap_or_default();
    while let [0x81, 0x00, _, _, inner @ ..] = rest {
        rest = inner;
    }
    match rest.split_first_chunk() {
        Some((&IPV4, ip @ [first, ..])) => {
            ip.len() >= usize::from(first & 15) * 4 + TRANSPORT_BYTES
        }
        Some((&IPV6, ip)) => ip.len() >= 40 + TRANSPORT_BYTES,
        _ => false,
    }
}
