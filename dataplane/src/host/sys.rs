//! The system calls that the standard library lacks.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
use rustix::process::umask;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const ETHTOOL_GDRVINFO: u32 = 0x03;
/// The size of `struct ethtool_drvinfo`.
const DRIVER_INFO_BYTES: usize = 196;

pub(super) fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The CPUs that this thread may run on, in order.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU as u32).filter(|&cpu| set.is_set(cpu as usize)).collect())
}

/// Confines this thread, and those that it starts later, to `cpus`.
pub fn pin(cpus: &[u32]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu as usize));
    Ok(sched_setaffinity(None, &set)?)
}

/// Has the files that `create` makes belong to their owner alone, from their first moment.
pub fn owner_only<T>(create: impl FnOnce() -> T) -> T {
    let before = umask(Mode::from_raw_mode(0o177));
    let created = create();
    umask(before);
    created
}

/// A packet socket for no protocol, which receives nothing until it is bound.
pub(super) fn packet_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn set_option<T>(
    socket: &OwnedFd,
    level: libc::c_int,
    name: libc::c_int,
    value: T,
) -> io::Result<()> {
    let (value, length) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel is told the value's size. With the options that this module sets, it only
    // reads the value and the filter program that it may point to, and keeps no pointer.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) }).map(drop)
}

/// A blank ioctl request about an interface.
fn request_for(name: &str) -> io::Result<libc::ifreq> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    // SAFETY: zeros are valid for each of its members.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    Ok(request)
}

/// A new tap, which doesn't block.
pub fn create_tap(name: &str) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    let mut request = request_for(name)?;
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: this ioctl writes only within the request.
    check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    Ok(file)
}

/// A kernel network interface. The modes set through this end when it is dropped.
pub struct KernelInterface {
    name: String,
    socket: OwnedFd,
}

impl KernelInterface {
    pub fn open(name: &str) -> io::Result<Self> {
        request_for(name)?;
        Ok(Self { name: name.into(), socket: packet_socket()? })
    }

    /// # Safety
    /// `question` must be an ioctl that takes a `struct ifreq`, and `data` what it points to, if any.
    unsafe fn ask(&self, question: libc::Ioctl, data: &mut [u8]) -> io::Result<libc::ifreq> {
        let mut request = request_for(&self.name)?;
        request.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
        // SAFETY: the caller vouches that it writes only within the request and `data`.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), question, &mut request) })?;
        Ok(request)
    }

    pub fn index(&self) -> io::Result<i32> {
        Ok(netdevice::name_to_index(&self.socket, &self.name)?.cast_signed())
    }

    pub fn mtu(&self) -> io::Result<u32> {
        // SAFETY: this ioctl takes no data, and fills this member.
        Ok(unsafe { self.ask(libc::SIOCGIFMTU, &mut [])?.ifr_ifru.ifru_mtu }.cast_unsigned())
    }

    /// Whether it is up and has a carrier.
    pub fn is_running(&self) -> bool {
        // SAFETY: this ioctl takes no data, and fills this member.
        let flags =
            unsafe { self.ask(libc::SIOCGIFFLAGS, &mut []).map(|it| it.ifr_ifru.ifru_flags) };
        flags.is_ok_and(|flags| i32::from(flags) & libc::IFF_RUNNING != 0)
    }

    /// The name that `ethtool -i` shows.
    pub fn driver(&self) -> Option<String> {
        let mut info = [0; DRIVER_INFO_BYTES];
        info[..4].copy_from_slice(&ETHTOOL_GDRVINFO.to_ne_bytes());
        // SAFETY: the data starts with an ethtool command, and has room for its answer.
        unsafe { self.ask(libc::SIOCETHTOOL, &mut info) }.ok()?;
        Some(CStr::from_bytes_until_nul(&info[4..]).ok()?.to_string_lossy().into())
    }

    pub fn accept_all_multicast(&self) -> io::Result<()> {
        self.join(libc::PACKET_MR_ALLMULTI)
    }

    pub fn accept_all_unicast(&self) -> io::Result<()> {
        self.join(libc::PACKET_MR_PROMISC)
    }

    fn join(&self, mode: libc::c_int) -> io::Result<()> {
        let request = libc::packet_mreq {
            mr_ifindex: self.index()?,
            mr_type: mode as libc::c_ushort,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        set_option(&self.socket, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, request)
    }
}

/// Gives the kernel the memory that has been freed, which the allocator would keep.
pub fn return_free_memory() {
    // SAFETY: it touches only memory that nobody has.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
