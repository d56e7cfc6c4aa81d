//! The system calls that the standard library lacks.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub(super) fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The CPUs that this thread may run on, in order.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    // SAFETY: a zeroed set is empty, the kernel is told its size, and the indexes lie within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        check(libc::sched_getaffinity(0, size_of_val(&set), &mut set))?;
        let all = 0..libc::CPU_SETSIZE as u32;
        Ok(all.filter(|&cpu| libc::CPU_ISSET(cpu as usize, &set)).collect())
    }
}

/// Confines this thread, and those that it starts later, to `cpus`.
pub fn pin(cpus: &[u32]) -> io::Result<()> {
    // SAFETY: a zeroed set is empty, `CPU_SET` checks its index, and the kernel is told the size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu as usize, &mut set));
        check(libc::sched_setaffinity(0, size_of_val(&set), &set)).map(drop)
    }
}

/// Has the files that `create` makes belong to their owner alone, from their first moment.
pub fn owner_only<T>(create: impl FnOnce() -> T) -> T {
    // SAFETY: umask can't fail and touches no memory.
    let before = unsafe { libc::umask(0o177) };
    let created = create();
    // SAFETY: as above.
    unsafe { libc::umask(before) };
    created
}

/// A packet socket for no protocol, which receives nothing until it is bound.
pub(super) fn packet_socket() -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(check(libc::socket(libc::AF_PACKET, kind, 0))?) })
}

pub(super) fn set_option<T>(
    socket: &OwnedFd,
    level: libc::c_int,
    name: libc::c_int,
    value: T,
) -> io::Result<()> {
    let (value, length) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel is told the value's size, and only reads it.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) }).map(drop)
}

/// A kernel network interface. The modes set through this end when it is dropped.
pub struct Interface {
    name: [libc::c_char; libc::IFNAMSIZ],
    socket: OwnedFd,
}

impl Interface {
    pub fn open(name: &str) -> io::Result<Self> {
        let mut padded = [0; libc::IFNAMSIZ];
        if name.len() >= padded.len() {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        padded.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        Ok(Self { name: padded, socket: packet_socket()? })
    }

    fn ask(&self, question: libc::Ioctl) -> io::Result<libc::ifreq> {
        // SAFETY: the request is plain data, and these ioctls write only within it.
        unsafe {
            let mut request = libc::ifreq { ifr_name: self.name, ..std::mem::zeroed() };
            check(libc::ioctl(self.socket.as_raw_fd(), question, &mut request))?;
            Ok(request)
        }
    }

    pub fn index(&self) -> io::Result<i32> {
        // SAFETY: this ioctl fills this member.
        Ok(unsafe { self.ask(libc::SIOCGIFINDEX)?.ifr_ifru.ifru_ifindex })
    }

    pub fn mtu(&self) -> io::Result<u32> {
        // SAFETY: this ioctl fills this member.
        Ok(unsafe { self.ask(libc::SIOCGIFMTU)?.ifr_ifru.ifru_mtu }.cast_unsigned())
    }

    /// Whether it is up and has a carrier.
    pub fn is_running(&self) -> bool {
        // SAFETY: this ioctl fills this member.
        let flags = self.ask(libc::SIOCGIFFLAGS).map(|reply| unsafe { reply.ifr_ifru.ifru_flags });
        flags.is_ok_and(|flags| i32::from(flags) & libc::IFF_RUNNING != 0)
    }

    /// Runs the ethtool command that `request` starts with, and leaves the answer there.
    ///
    /// # Safety
    /// `request` must have room for that command's answer.
    pub unsafe fn ethtool(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: the outer request is plain data, and the caller vouches for the inner one.
        unsafe {
            let mut outer = libc::ifreq { ifr_name: self.name, ..std::mem::zeroed() };
            outer.ifr_ifru.ifru_data = request.as_mut_ptr().cast();
            check(libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL, &mut outer)).map(drop)
        }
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
