//! Documents as terminal text.

use comfy_table::{CellAlignment, Table, presets};

use crate::{Block, Document};

pub fn to_text(document: &Document) -> String {
    let blocks: Vec<_> = document.0.iter().map(block_text).collect();
    blocks.join("\n\n") + "\n"
}

/// Spells out control characters, which in a name from outside could drive the terminal.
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
        Block::Sentence(text) => printable(text),
        Block::Advice { purpose, command } => printable(&format!("{purpose}:  {command}")),
        Block::Table { header, rows } => {
            let cells = |row: &[String]| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>();
            let mut table = Table::new();
            table
                .load_preset(presets::NOTHING)
                .set_header(cells(header))
                .add_rows(rows.iter().map(|row| cells(row)));
            for (index, column) in table.column_iter_mut().enumerate() {
                column.set_padding((2, 1));
                column.set_cell_alignment(if index == 0 {
                    CellAlignment::Left
                } else {
                    CellAlignment::Right
                });
            }
            table.trim_fmt()
        }
    }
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
