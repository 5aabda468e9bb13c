//! Which rows of a table a copy takes.

use std::collections::HashSet;
use std::fmt;
use std::sync::OnceLock;

use crate::error::{Error, Result};

/// With up to this many rows of the table for each index, a bit for each row is the faster set.
const MOST_BITS_PER_INDEX: usize = 1024;

pub(crate) struct RowIndices {
    /// Each is below `table_rows`.
    rows: Vec<usize>,
    table_rows: usize,
    /// Whether a later index is the same. Only a destination needs to know.
    is_repeated_later: OnceLock<Vec<bool>>,
}

impl RowIndices {
    /// A negative index counts from the table's end, as in NumPy.
    pub(crate) fn new<I: Copy + TryInto<i128>>(indices: &[I], table_rows: usize) -> Result<Self> {
        let number = |index: I| index.try_into().unwrap_or(i128::MAX);
        let row = |&index: &I| match i64::try_from(number(index)) {
            Ok(index) if index < 0 => table_rows.wrapping_add_signed(index as isize),
            Ok(index) => index as usize,
            Err(_) => usize::MAX,
        };
        let mut rows = Vec::new();
        let requested = indices.len().saturating_mul(size_of::<usize>());
        rows.try_reserve_exact(indices.len()).map_err(|_| Error::OutOfHostMemory { requested })?;
        rows.extend(indices.iter().map(row));
        // The copy is what is checked, since another thread may write a binding's indices.
        match rows.iter().position(|&row| row >= table_rows) {
            None => Ok(Self { rows, table_rows, is_repeated_later: OnceLock::new() }),
            Some(position) => {
                let index = number(indices[position]).to_string();
                Err(Error::RowIndexOutOfRange { index, position, table_rows })
            }
        }
    }

    pub(crate) fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// For each index, whether a later one overwrites its row. Threads write rows in any order, so
    /// those have to be left out.
    pub(crate) fn overwritten(&self) -> &[bool] {
        self.is_repeated_later.get_or_init(|| {
            let backwards = self.rows.iter().rev();
            let mut repeated: Vec<_> = if self.table_rows / MOST_BITS_PER_INDEX <= self.rows.len() {
                let mut seen = vec![0u64; self.table_rows.div_ceil(64)];
                let mut mark = |word: usize, bit: u64| {
                    let marked = seen[word] | bit;
                    std::mem::replace(&mut seen[word], marked) == marked
                };
                backwards.map(|row| mark(row / 64, 1 << (row % 64))).collect()
            } else {
                let mut seen = HashSet::with_capacity(self.rows.len());
                backwards.map(|row| !seen.insert(row)).collect()
            };
            repeated.reverse();
            repeated
        })
    }
}

impl PartialEq for RowIndices {
    fn eq(&self, other: &Self) -> bool {
        self.rows == other.rows
    }
}

impl Eq for RowIndices {}

impl fmt::Debug for RowIndices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} rows", self.rows.len(), self.table_rows)
    }
}
