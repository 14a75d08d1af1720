//! The one shape that every result takes before it is drawn.

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Document(pub Vec<Block>);

#[derive(Debug, Clone, PartialEq)]
pub enum Block {
    Sentence(String),
    /// The first column holds labels and the others figures. Rows may be short.
    Table {
        header: Vec<String>,
        rows: Vec<Vec<String>>,
    },
    /// A line to type, and what it is for.
    Advice {
        purpose: String,
        command: String,
    },
}

pub trait Render {
    fn document(&self) -> Document;
}

impl Document {
    pub fn sentence(&mut self, text: impl Into<String>) {
        self.0.push(Block::Sentence(text.into()));
    }

    /// Adds nothing if there are no rows.
    pub fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let rows: Vec<_> = rows.into_iter().collect();
        if !rows.is_empty() {
            self.0.push(Block::Table {
                header: header.iter().map(|&title| title.to_owned()).collect(),
                rows,
            });
        }
    }

    pub fn advice(&mut self, purpose: impl Into<String>, command: impl Into<String>) {
        self.0.push(Block::Advice { purpose: purpose.into(), command: command.into() });
    }
}
