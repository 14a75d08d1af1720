//! Reads the tables of a profiler's SQLite file.

use std::{path::Path, rc::Rc};

use foldhash::HashMap;
use rusqlite::{Connection, OpenFlags, Statement};

use super::error::Error;

/// Views are never read, since one can compute for ever.
pub struct Database(Connection);

pub struct Row<'a>(&'a rusqlite::Row<'a>);

/// Looks up text by its id. Only what events name is fetched: the rest includes the environment.
pub struct Strings<'a> {
    lookup: Option<Statement<'a>>,
    known: HashMap<Option<i64>, Rc<str>>,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Database {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path)?;
        Ok(Self(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?))
    }

    pub fn has(&self, table: &str, column: &str) -> rusqlite::Result<bool> {
        let query = "SELECT count(*) FROM sqlite_master, pragma_table_info(?1) AS info WHERE sqlite_master.type = 'table' AND sqlite_master.name = ?1 AND info.name = ?2";
        self.0.query_row(query, [table, column], |row| row.get(0))
    }

    /// The rest of the name of each table that starts with `prefix`.
    pub fn suffixes(&self, prefix: &str) -> rusqlite::Result<Vec<String>> {
        let query = "SELECT substr(name, length(?1) + 1) FROM sqlite_master WHERE type = 'table' AND instr(name, ?1) = 1";
        self.0.prepare(query)?.query_map([prefix], |row| row.get(0))?.collect()
    }

    /// Visits a table's rows. Empty tables are absent, and columns vary by version: a missing one is null.
    pub fn each(
        &self,
        table: &str,
        columns: &[&str],
        mut visit: impl FnMut(Row<'_>),
    ) -> rusqlite::Result<()> {
        if !self.has(table, columns[0])? {
            return Ok(());
        }
        let column = |&column: &&str| {
            Ok(if self.has(table, column)? { quoted(column) } else { "NULL".to_owned() })
        };
        let columns = columns.iter().map(column).collect::<rusqlite::Result<Vec<_>>>()?.join(", ");
        let mut query = self.0.prepare(&format!("SELECT {columns} FROM {}", quoted(table)))?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            visit(Row(row));
        }
        Ok(())
    }

    pub fn strings(&self, table: &str, [id, text]: [&str; 2]) -> rusqlite::Result<Strings<'_>> {
        let query =
            format!("SELECT {} FROM {} WHERE {} = ?1", quoted(text), quoted(table), quoted(id));
        let lookup = self.has(table, text)?.then(|| self.0.prepare(&query)).transpose()?;
        Ok(Strings { lookup, known: HashMap::default() })
    }
}

impl Row<'_> {
    pub fn number(&self, column: usize) -> Option<i64> {
        self.0.get(column).ok()
    }

    /// A number that identifies something, or zero.
    pub fn id(&self, column: usize) -> u64 {
        self.number(column).unwrap_or(0) as u64
    }

    pub fn size(&self, column: usize) -> Option<u64> {
        self.number(column)?.try_into().ok()
    }

    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        self.0.get_ref(column).ok()?.as_bytes().ok()
    }

    pub fn text(&self, column: usize) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(column)?).into_owned())
    }

    /// The start and the end, which are the first two columns.
    pub fn time(&self) -> [i64; 2] {
        [0, 1].map(|column| self.number(column).unwrap_or(-1))
    }
}

impl Strings<'_> {
    /// Gives empty text for an unknown id.
    pub fn get(&mut self, id: Option<i64>) -> Rc<str> {
        let fetch = || {
            let text = |row: &rusqlite::Row<'_>| Ok(Row(row).text(0));
            let found = self.lookup.as_mut().and_then(|it| it.query_row([id], text).ok().flatten());
            found.unwrap_or_default().into()
        };
        self.known.entry(id).or_insert_with(fetch).clone()
    }
}
