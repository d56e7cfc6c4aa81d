//! BIRD's configuration file, and its control socket.

use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sidelane_engine::election::Speaker;
use tempfile::NamedTempFile;

use super::bird_config::{self, BirdConfig};
use super::bird_reports::{self, BirdRoute, BirdSessions};
use super::passwords::Passwords;

const PATIENCE: Duration = Duration::from_secs(2);

/// Where a balancer and its BIRD meet.
pub struct BirdFiles {
    pub socket: PathBuf,
    pub config: PathBuf,
    pub control: PathBuf,
}

impl BirdFiles {
    pub fn beside(socket: &Path) -> Self {
        let [config, control] = ["bird.conf", "bird.ctl"].map(|it| socket.with_extension(it));
        Self { socket: socket.into(), config, control }
    }

    /// Lets BIRD start before the balancer has.
    pub fn ensure_config(&self) -> io::Result<()> {
        if self.config.exists() {
            return Ok(());
        }
        match self.draft(&[], &Passwords::default())?.persist_noclobber(&self.config) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => Ok(()),
        }
    }

    /// Whether routers may be keeping the routes of an earlier BIRD with this configuration.
    pub fn restarts_gracefully(&self) -> bool {
        let text = std::fs::read_to_string(&self.config).unwrap_or_default();
        text.lines().any(|line| line.trim() == bird_config::GRACEFUL)
    }

    /// It is renamed into place, so that BIRD never reads half a file.
    fn draft(&self, speakers: &[Speaker], passwords: &Passwords) -> io::Result<NamedTempFile> {
        let directory = self.config.parent().filter(|it| !it.as_os_str().is_empty());
        let directory = directory.unwrap_or(Path::new("."));
        std::fs::create_dir_all(directory)?;
        let mut draft = NamedTempFile::new_in(directory)?;
        // Without passwords, BIRD may run as another user.
        let mode = if passwords.is_empty() { 0o644 } else { 0o600 };
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.write_all(BirdConfig { speakers, passwords }.to_string().as_bytes())?;
        Ok(draft)
    }
}

pub struct Bird {
    files: BirdFiles,
    /// What the file says.
    written: Option<Arc<Vec<Speaker>>>,
    connection: Option<BufReader<UnixStream>>,
    /// Whether the process at the other end has read the file as it is.
    is_loaded: bool,
    is_safe: bool,
}

impl Bird {
    pub fn new(files: BirdFiles) -> Self {
        Self { files, written: None, connection: None, is_loaded: false, is_safe: false }
    }

    /// Whether it is certain that no BIRD runs with an older configuration.
    pub fn is_safe(&self) -> bool {
        self.is_safe
    }

    /// Has the file written again, even for the same speakers.
    pub fn outdate(&mut self) {
        self.written = None;
    }

    /// Has BIRD run these speakers, and gives its sessions.
    pub fn configure(
        &mut self,
        speakers: &Arc<Vec<Speaker>>,
        passwords: &Passwords,
    ) -> Result<BirdSessions> {
        self.is_safe = false;
        if self.written.as_ref().is_none_or(|written| !Arc::ptr_eq(written, speakers)) {
            let path = &self.files.config;
            // A balancer that has never spoken BGP leaves no file about.
            if speakers.is_empty() && !path.exists() {
                self.is_safe = true;
                return Ok(BirdSessions::new());
            }
            let written =
                self.files.draft(speakers, passwords).and_then(|draft| Ok(draft.persist(path)?));
            written.with_context(|| format!("cannot write {}", path.display()))?;
            (self.written, self.is_loaded) = (Some(speakers.clone()), false);
        }
        let mut connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        if !self.is_loaded {
            ask(&mut connection, "configure")?;
        }
        (self.is_loaded, self.is_safe) = (true, true);
        let learns = speakers.iter().any(|speaker| speaker.network.learns_routes());
        let protocols =
            ask(&mut connection, if learns { "show protocols all" } else { "show protocols" })?;
        let mut sessions = bird_reports::sessions(&protocols);
        let mut peers = speakers.iter().flat_map(|it| &it.network.bgp).flat_map(|it| &it.peers);
        if peers.any(|peer| peer.bfd) {
            // BIRD refuses this until it has started BFD, which says nothing of BGP.
            let Ok(bfd) = ask(&mut connection, "show bfd sessions") else { return Ok(sessions) };
            for (peer, interface) in bird_reports::without_bfd(&bfd) {
                let name = bird_config::session_name(interface, peer);
                sessions.entry(name).and_modify(|session| session.lacks_bfd = true);
            }
        }
        self.connection = Some(connection);
        Ok(sessions)
    }

    /// The best learned route to each prefix in one of its tables.
    pub fn routes(&mut self, table: &str) -> Result<Vec<BirdRoute>> {
        let mut connection = self.connection.take().context("BIRD has gone")?;
        let command = format!("show route table {table} primary all where source = RTS_BGP");
        let lines = ask(&mut connection, &command)?;
        self.connection = Some(connection);
        Ok(bird_reports::routes(&lines).collect())
    }

    fn connect(&mut self) -> Result<BufReader<UnixStream>> {
        self.is_loaded = false;
        let BirdFiles { socket, control, .. } = &self.files;
        let stream = match UnixStream::connect(control) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                self.is_safe = true;
                bail!("BIRD is not running; start `sidelane bird --socket {}`", socket.display())
            }
            other => {
                other.with_context(|| format!("cannot reach BIRD at {}", control.display()))?
            }
        };
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let mut connection = BufReader::new(stream);
        reply(&mut connection)?;
        Ok(connection)
    }
}

fn ask(connection: &mut BufReader<UnixStream>, command: &str) -> Result<Vec<String>> {
    connection.get_mut().write_all(format!("{command}\n").as_bytes()).context("BIRD has gone")?;
    reply(connection)
}

/// The lines of one reply, without their codes. A line starts with four digits and then `-`, or a
/// space if it is the last; or with a space alone if its code is that of the line before.
fn reply(connection: &mut impl BufRead) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for line in connection.lines() {
        let line = line.context("BIRD doesn't answer")?;
        let (code, text) =
            line.split_at_checked(if line.starts_with(' ') { 1 } else { 5 }).unwrap_or_default();
        if code.starts_with(['8', '9']) {
            let remedy = match text.contains("Permission denied") {
                true => "run it as the balancer's user, who alone may read passwords",
                false => "it must be 2.0.8 or later",
            };
            bail!("BIRD refuses its configuration ({text}); {remedy}");
        }
        lines.push(text.into());
        if code.len() == 5 && code.ends_with(' ') {
            return Ok(lines);
        }
    }
    bail!("BIRD has gone")
}
