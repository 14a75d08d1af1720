//! Documents as terminal text.

use busway_analysis::Verdict;
use comfy_table::{CellAlignment, Table, presets};
use textwrap::Options;

use crate::document::{Bar, Block, Callout, Document, Shares, figure_columns};

const WIDTH: usize = 100;
const BAR_CELLS: f64 = 16.0;
const SHARE_CELLS: f64 = 24.0;
const SHARE_MARKS: [char; 4] = ['█', '▓', '▒', '·'];

pub fn to_text(document: &Document) -> String {
    let blocks: Vec<_> =
        document.0.iter().map(block_text).filter(|text| !text.is_empty()).collect();
    blocks.join("\n\n") + "\n"
}

/// Escapes control characters, since a name from a file could otherwise send commands to the
/// terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default())
        } else {
            safe.push(character)
        }
    }
    safe
}

fn block_text(block: &Block) -> String {
    match block {
        Block::Heading(text) => {
            format!("{}\n{}", printable(text), "─".repeat(text.chars().count().min(WIDTH)))
        }
        Block::Sentence(text) => printable(text),
        Block::Verdict(_, text) => wrapped(text, "", ""),
        Block::Advice { purpose, command } => printable(&format!("{purpose}:  {command}")),
        Block::Table { header, rows } => table(header, rows),
        Block::Findings(findings) => {
            findings.iter().enumerate().map(finding).collect::<Vec<_>>().join("\n\n")
        }
        Block::Bars(bars) => {
            let header = ["", "measured", "limit", "share of the limit", ""].map(str::to_owned);
            table(&header, &bars.iter().map(bar).collect::<Vec<_>>())
        }
        Block::Path(steps) => {
            let rows = steps.iter().map(|step| {
                vec![step.link.clone(), format!("to {}", step.port), step.note.clone()]
            });
            table(&["link", "towards the CPU", ""].map(str::to_owned), &rows.collect::<Vec<_>>())
        }
        Block::Shares(all) => shares(all),
        Block::FlameGraph(_)
        | Block::Chart(_)
        | Block::Plot(_)
        | Block::Timeline(_)
        | Block::Memories(_) => String::new(),
    }
}

fn wrapped(text: &str, first: &str, rest: &str) -> String {
    let options = Options::new(WIDTH).initial_indent(first).subsequent_indent(rest);
    textwrap::fill(&printable(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation))
}

fn finding((index, Callout { verdict, message }): (usize, &Callout)) -> String {
    let mark =
        if *verdict == Verdict::Healthy { "·  ".to_owned() } else { format!("{}. ", index + 1) };
    let fixes =
        message.fixes.iter().map(|fix| printable(&format!("   {}:  {}", fix.purpose, fix.command)));
    let paragraphs =
        [&message.headline, &message.detail].into_iter().filter(|text| !text.is_empty());
    let prose = paragraphs.zip([&mark, "   "]).map(|(text, first)| wrapped(text, first, "   "));
    prose.chain(fixes).collect::<Vec<_>>().join("\n")
}

/// At one scale most bars would not fill a character, so here each is drawn against its own limit.
fn bar(bar: &Bar) -> Vec<String> {
    let drawn = bar.limit.map(|limit| {
        let share = bar.value.0 / limit.0;
        let full = (share.clamp(0.0, 1.0) * BAR_CELLS).round() as usize;
        format!(
            "{}{} {:>3.0}%",
            "█".repeat(full),
            "░".repeat(BAR_CELLS as usize - full),
            100.0 * share
        )
    });
    let limit = bar.limit.map(|limit| limit.to_string());
    vec![
        bar.label.clone(),
        bar.value.to_string(),
        limit.unwrap_or_default(),
        drawn.unwrap_or_default(),
        bar.note.clone(),
    ]
}

fn shares(shares: &Shares) -> String {
    let row = |(name, times): &(String, [i64; 4])| {
        let (total, mut bar, mut reached) = (times.iter().sum::<i64>().max(1), Vec::new(), 0);
        for (part, mark) in times.iter().zip(SHARE_MARKS) {
            reached += part;
            bar.resize((SHARE_CELLS * reached as f64 / total as f64).round() as usize, mark);
        }
        [name.clone(), String::from_iter(bar)].into_iter().chain(Shares::figures(*times)).collect()
    };
    let parts = Shares::PARTS.iter().zip(SHARE_MARKS).map(|(name, mark)| format!("{mark} {name}"));
    let header = Vec::from_iter(["", "", "span"].map(str::to_owned).into_iter().chain(parts));
    table(&header, &Vec::from_iter(shares.rows.iter().map(row)))
}

fn table(header: &[String], rows: &[Vec<String>]) -> String {
    let cells = |row: &[String]| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>();
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(cells(header))
        .add_rows(rows.iter().map(|row| cells(row)));
    for (column, is_figures) in table.column_iter_mut().zip(figure_columns(header, rows)) {
        column.set_padding((2, 1));
        column.set_cell_alignment(if is_figures {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_never_reach_the_terminal() {
        let mut document = Document::default();
        document.sentence("GPU \u{1b}[2J µ");
        document.table(&["a\n"], [vec!["b\u{9b}".to_owned()]]);
        assert_eq!(to_text(&document), "GPU \\u{1b}[2J µ\n\n  a\\n\n  b\\u{9b}\n");
    }
}
