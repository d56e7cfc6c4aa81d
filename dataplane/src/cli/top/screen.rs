//! Fits a page to the terminal, and follows the keys.

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{LineGauge, Sparkline};
use sidelane_api::client::Error;

use super::sections::{Page, Picture, Section, Severity};
use crate::cli::output::harmless;

const KEYS: &str = "q quit  1-8 or Tab one section  0 all  Up Down PgUp PgDn scroll  p pause";

pub struct Screen {
    page: Page,
    /// Why the page is old.
    trouble: Option<String>,
    /// The section that has the screen to itself, and the first of its rows that is shown.
    focus: Option<usize>,
    scroll: usize,
    /// The rows that fitted when it was last drawn.
    height: usize,
    is_paused: bool,
}

impl Screen {
    pub fn new(page: Page) -> Self {
        Self { page, trouble: None, focus: None, scroll: 0, height: 0, is_paused: false }
    }

    pub fn update(&mut self, page: Result<Page, Error>) {
        self.trouble = match page {
            Ok(_) if self.is_paused => None,
            Ok(page) => {
                self.page = page;
                None
            }
            Err(error) => Some(error.to_string()),
        };
    }

    pub fn press(&mut self, key: KeyCode) {
        let (count, before) = (self.page.sections.len(), self.focus);
        match key {
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Char('0') | KeyCode::Esc => self.focus = None,
            KeyCode::Char(digit @ '1'..='9') => {
                self.focus =
                    Some(digit as usize - '1' as usize).filter(|&it| it < count).or(before);
            }
            KeyCode::Tab | KeyCode::Right => {
                self.focus = Some(before.map_or(0, |it| it + 1)).filter(|&it| it < count);
            }
            KeyCode::BackTab | KeyCode::Left => self.focus = before.unwrap_or(count).checked_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.scroll = self.scroll.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.scroll = self.scroll.saturating_sub(1),
            KeyCode::PageDown => self.scroll = self.scroll.saturating_add(self.height),
            KeyCode::PageUp => self.scroll = self.scroll.saturating_sub(self.height),
            KeyCode::Home => self.scroll = 0,
            KeyCode::End => self.scroll = usize::MAX,
            _ => {}
        }
        if self.focus != before {
            self.scroll = 0;
        }
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let [top, body, bottom] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)])
                .areas(frame.area());
        let alarm = match &self.trouble {
            Some(_) => Some("NO ANSWER"),
            None => self.page.alarm.or(self.is_paused.then_some("PAUSED")),
        };
        let title = alarm.map_or("sidelane".bold(), |alarm| alarm.red().bold().reversed());
        frame.render_widget(
            Line::from_iter([title, "  ".into(), Span::raw(&self.page.summary)]),
            top,
        );
        let footer = self.trouble.as_deref().map_or(KEYS.dim(), |it| harmless(it).red());
        frame.render_widget(footer, bottom);

        let sections = &self.page.sections;
        let shown: Vec<_> = match self.focus {
            Some(index) => vec![index],
            None => (0..sections.len()).filter(|&it| !sections[it].rows.is_empty()).collect(),
        };
        self.height = usize::from(body.height).saturating_sub(shown.len());
        let lengths: Vec<_> = shown.iter().map(|&index| sections[index].rows.len()).collect();
        let hidden = lengths.iter().sum::<usize>().saturating_sub(self.height);
        self.scroll = self.scroll.min(if self.focus.is_some() { hidden } else { 0 });
        let mut lines = body.rows();
        for (&index, room) in shown.iter().zip(share(self.height, &lengths)) {
            draw_section(frame, &mut lines, (index + 1, &sections[index]), self.scroll, room);
        }
    }
}

/// Deals out the lines one at a time, to whoever wants more.
fn share(mut lines: usize, wanted: &[usize]) -> Vec<usize> {
    let mut given = vec![0; wanted.len()];
    while lines > 0 && given != wanted {
        for (given, _) in given.iter_mut().zip(wanted).filter(|(given, wanted)| **given < **wanted)
        {
            *given += lines.min(1);
            lines = lines.saturating_sub(1);
        }
    }
    given
}

fn draw_section(
    frame: &mut Frame,
    lines: &mut impl Iterator<Item = Rect>,
    (number, section): (usize, &Section),
    first: usize,
    room: usize,
) {
    let Some(line) = lines.next() else { return };
    let [name, state, figures @ ..] = section.headings;
    let (style, count) = (Style::new().black().on_cyan(), section.rows.len());
    frame.buffer_mut().set_style(line, style);
    let rest = draw_cells(frame, line, &format!("{number} {name}"), Span::raw(state), figures);
    if room < count {
        let range = format!("{}-{} of {count} ", first + room.min(1), first + room);
        frame.render_widget(Line::from(range).right_aligned(), rest);
    }
    for (row, line) in section.rows.iter().skip(first).take(room).zip(lines) {
        let (text, color) = match row.severity {
            Severity::Calm => (Color::Reset, Color::Green),
            Severity::Wary => (Color::Yellow, Color::Yellow),
            Severity::Alarmed => (Color::Red, Color::Red),
        };
        let (state, figures) =
            (harmless(&row.state).fg(text), row.figures.each_ref().map(|it| &**it));
        let rest = draw_cells(frame, line, &row.name, state, figures);
        draw_picture(frame, rest, &row.picture, color);
    }
}

/// Returns the place that is left for a picture.
fn draw_cells(frame: &mut Frame, line: Rect, name: &str, state: Span, figures: [&str; 3]) -> Rect {
    use Constraint::{Fill, Length};
    let [names, states, first, second, third, rest] =
        Layout::horizontal([Fill(3), Length(12), Length(7), Length(6), Length(6), Fill(2)])
            .spacing(1)
            .areas(line);
    frame.render_widget(Span::raw(shortened(&harmless(name), names.width.into())), names);
    frame.render_widget(state, states);
    for (figure, place) in figures.into_iter().zip([first, second, third]) {
        frame.render_widget(Line::from(figure).right_aligned(), place);
    }
    rest
}

/// Long names mostly differ at their ends, as those of pods do, so the middle goes.
fn shortened(name: &str, width: usize) -> String {
    let letters: Vec<_> = name.chars().collect();
    if letters.len() <= width || width < 3 {
        return name.into();
    }
    let (start, end) = (&letters[..width / 3], &letters[letters.len() - (width - width / 3 - 1)..]);
    start.iter().chain(&['…']).chain(end).collect()
}

fn draw_picture(frame: &mut Frame, place: Rect, picture: &Picture, color: Color) {
    let (history, peak) = match picture {
        Picture::Sparkline(history) => (&history.0, None),
        Picture::Load(history) => (&history.0, Some(1.0)),
        Picture::Bar(fill) => {
            let bar = LineGauge::default().ratio(fill.clamp(0.0, 1.0)).label("").filled_symbol("━");
            return frame
                .render_widget(bar.filled_style(color).unfilled_style(Color::DarkGray), place);
        }
        Picture::Text(text) => return frame.render_widget(harmless(text).fg(color), place),
    };
    let recent = &history[history.len().saturating_sub(place.width.into())..];
    let peak = peak.unwrap_or(recent.iter().copied().fold(f32::MIN_POSITIVE, f32::max));
    // Any traffic shows, and the top eighth stays free to keep the lines apart.
    let height = |&rate: &f32| (rate / peak * 7.0).min(7.0).ceil() as u64;
    let sparkline = Sparkline::default().data(recent.iter().map(height)).max(8);
    frame.render_widget(sparkline.fg(color), place);
}
