//! `sidelane top`: a running balancer's rates and state, on one screen.

mod rates;
mod screen;
mod sections;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use rates::Rates;
use screen::Screen;
use sidelane_api::client::{Client, Error};
use sidelane_api::messages::{BackendRow, DropRow, PeerRow, PortRow, ServiceRow, Status, TableRow};

use super::Failure;
use super::remote::{Remote, SocketFlag};
use crate::host::signals::StopSignals;

/// The first rates come after this long, whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
/// A balancer that takes longer to answer is reported, since the figures are getting old.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The time between readings, in seconds
    #[arg(short = 'd', long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    #[command(flatten)]
    socket: SocketFlag,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|it| (0.1..=3600.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds, from 0.1 to 3600")
}

struct StatusSample {
    at: Instant,
    status: Status,
    ports: Vec<PortRow>,
    services: Vec<ServiceRow>,
    backends: Vec<BackendRow>,
    drops: Vec<DropRow>,
    tables: Vec<TableRow>,
    peers: Vec<PeerRow>,
}

impl StatusSample {
    async fn take(client: &Client) -> Result<Self, Error> {
        let status = client.status().await?;
        Ok(Self {
            at: Instant::now(),
            ports: client.ports(None).await?,
            services: client.services(None).await?,
            drops: client.drops(None).await?,
            backends: client.backends(None).await?,
            tables: client.tables().await?,
            peers: if status.sync.is_some() { client.peers().await? } else { Vec::new() },
            status,
        })
    }
}

enum News {
    Reading(Box<Result<StatusSample, Error>>),
    Terminal(Event),
    End,
}

pub fn main(Args { interval, socket }: Args) -> Result<(), Failure> {
    if !io::stdout().is_terminal() {
        return Err(Failure::invalid("top needs a terminal; in scripts use `sidelane show`"));
    }
    let remote = Remote::new(socket)?;
    let first = remote.wait(StatusSample::take(&remote.client))?;
    let (sender, news) = mpsc::channel();
    let keys = sender.clone();
    // Readings have a thread of their own, so that keys work while the balancer is slow.
    std::thread::spawn(move || {
        let _ = remote.wait(async {
            tokio::select! {
                () = read(&remote.client, interval, &sender) => {}
                () = signalled() => {}
            }
            Ok(())
        });
        let _ = sender.send(News::End);
    });
    let mut terminal = ratatui::try_init()?;
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| keys.send(News::Terminal(event)).is_ok()) {}
        let _ = keys.send(News::End);
    });
    let outcome = show(&mut terminal, first, &news);
    ratatui::try_restore()?;
    Ok(outcome?)
}

async fn read(client: &Client, interval: Duration, sender: &mpsc::Sender<News>) {
    tokio::time::sleep(FIRST_INTERVAL.min(interval)).await;
    loop {
        let reading = tokio::time::timeout(PATIENCE, StatusSample::take(client)).await;
        let reading = reading.unwrap_or(Err(Error::Broken("it does not answer".into())));
        if sender.send(News::Reading(Box::new(reading))).is_err() {
            return;
        }
        tokio::time::sleep(interval).await;
    }
}

/// The terminal must be put back before the process ends.
async fn signalled() {
    match StopSignals::new() {
        Ok(mut signals) => signals.next().await,
        Err(_) => std::future::pending().await,
    }
}

fn show(
    terminal: &mut DefaultTerminal,
    first: StatusSample,
    news: &Receiver<News>,
) -> io::Result<()> {
    let mut rates = Rates::default();
    let mut screen = Screen::new(sections::compose(&first, &mut rates));
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        match news.recv().unwrap_or(News::End) {
            News::Reading(reading) => {
                screen.update(reading.map(|reading| sections::compose(&reading, &mut rates)));
            }
            News::Terminal(Event::Key(key)) if ends(key) => return Ok(()),
            News::Terminal(Event::Key(key)) => screen.press(key.code),
            News::Terminal(_) => {}
            News::End => return Ok(()),
        }
    }
}

fn ends(key: KeyEvent) -> bool {
    key.code == KeyCode::Char('q')
        || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
}
