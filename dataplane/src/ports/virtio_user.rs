//! virtio-user ports whose peer may come late, or die and return.

use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use super::device::Device;
use crate::dpdk::{Eal, Ethdev, EthdevSetup, PortCounters, PortResources, ProbedDevice};

pub struct VirtioUser {
    eal: Eal,
    device: Device,
    resources: PortResources,
    setup: EthdevSetup,
    state: VirtioUserState,
    /// What the devices that were removed had counted.
    pub earlier: PortCounters,
}

enum VirtioUserState {
    Absent,
    /// As a server the driver blocks in its probe until the first peer connects.
    Listening(JoinHandle<Result<ProbedDevice>>),
    Attached(Ethdev),
}

impl VirtioUser {
    pub fn open(
        eal: Eal,
        device: Device,
        resources: PortResources,
        setup: EthdevSetup,
    ) -> Result<Self> {
        let (state, earlier) = (VirtioUserState::Absent, PortCounters::default());
        let mut port = Self { eal, device, resources, setup, state, earlier };
        if port.device.listens_on().is_some() {
            port.maintain()?;
        }
        Ok(port)
    }

    pub fn ethdev(&self) -> Option<&Ethdev> {
        match &self.state {
            VirtioUserState::Attached(ethdev) => Some(ethdev),
            _ => None,
        }
    }

    pub fn maintain(&mut self) -> Result<()> {
        let is_server = self.device.listens_on().is_some();
        self.state = match std::mem::replace(&mut self.state, VirtioUserState::Absent) {
            VirtioUserState::Absent if is_server => self.listen()?,
            VirtioUserState::Absent => {
                let path = self.device.get("path").unwrap_or_default();
                knock(Path::new(path)).with_context(|| format!("no vhost server at {path}"))?;
                self.attach(ProbedDevice::new(self.eal, &self.device.to_string())?)?
            }
            VirtioUserState::Listening(probe) if probe.is_finished() => {
                self.attach(probe.join().expect("a panic aborts the process")?)?
            }
            // A client never connects a second time, so it is replaced.
            VirtioUserState::Attached(ethdev) if !is_server && ethdev.live_queues() == 0 => {
                self.earlier = self.earlier.merge(ethdev.counters(), u64::saturating_add);
                // The driver has set an alarm to finish the disconnection, which needs the device.
                self.eal.await_deferred_work();
                VirtioUserState::Absent
            }
            unchanged => unchanged,
        };
        self.resources.link.set_queues(self.ethdev().map_or(0, Ethdev::live_queues));
        Ok(())
    }

    fn listen(&mut self) -> Result<VirtioUserState> {
        let path = self.device.listens_on().expect("only a server listens");
        crate::host::socket_file::clear(path)?;
        let (eal, devargs) = (self.eal, self.device.to_string());
        let probe = thread::Builder::new()
            .name("virtio-listen".into())
            .spawn(move || ProbedDevice::new(eal, &devargs))?;
        // Probes must not overlap in EAL. Once the socket exists, this one is past that part.
        while !probe.is_finished() && !path.exists() {
            thread::sleep(Duration::from_millis(1));
        }
        if probe.is_finished() {
            return self.attach(probe.join().expect("a panic aborts the process")?);
        }
        Ok(VirtioUserState::Listening(probe))
    }

    fn attach(&self, probed: ProbedDevice) -> Result<VirtioUserState> {
        let mut ethdev = Ethdev::new(probed, self.resources.clone());
        ethdev.bring_up(self.setup)?;
        Ok(VirtioUserState::Attached(ethdev))
    }
}

/// Checks that a server answers. The driver would wait for ever on one that hangs, and leaks five
/// descriptors each time that one hangs up on it, as a dying one does.
fn knock(path: &Path) -> io::Result<()> {
    // A vhost-user header: the request, the protocol's version, and the length of the body.
    const GET_FEATURES: [u32; 3] = [1, 1, 0];
    if path.metadata()?.file_type().is_char_device() {
        return Ok(());
    }
    let mut server = UnixStream::connect(path)?;
    server.set_read_timeout(Some(Duration::from_millis(1500)))?;
    server.write_all(GET_FEATURES.map(u32::to_ne_bytes).as_flattened())?;
    server.read_exact(&mut [0; size_of_val(&GET_FEATURES) + size_of::<u64>()])
}

impl Drop for VirtioUser {
    fn drop(&mut self) {
        if let (VirtioUserState::Listening(_), Some(path)) = (&self.state, self.device.listens_on())
        {
            let _ = std::fs::remove_file(path);
        }
    }
}
