//! Which arrays get a narrower dtype before they are copied.

use crate::{Dtype, Error, Result};

/// The widest type that each kind of array may have. The default changes nothing.
#[derive(Debug, Clone, Default)]
pub struct Narrowing(Vec<Dtype>);

impl Narrowing {
    /// Takes at most one type of each kind.
    pub fn new(widest: Vec<Dtype>) -> Result<Self> {
        for (index, later) in widest.iter().enumerate() {
            if let Some(earlier) = widest[..index].iter().find(|one| one.kind() == later.kind()) {
                return Err(Error::Layout(format!("give one of {earlier} and {later}, not both")));
            }
        }
        Ok(Self(widest))
    }

    fn target_of(&self, from: Dtype) -> Option<Dtype> {
        self.0.iter().copied().find(|to| to.kind() == from.kind() && to.size() <= from.size())
    }

    /// The type that an array of `from` gets. One that is narrower already keeps its own.
    pub fn of(&self, from: Dtype) -> Dtype {
        self.target_of(from).unwrap_or(from)
    }

    /// Fails if a narrowing was asked for and could apply to none of these.
    pub fn check_applies(&self, mut dtypes: impl Iterator<Item = Dtype> + Clone) -> Result<()> {
        match (self.0.first(), dtypes.clone().next()) {
            (Some(&to), Some(from)) if !dtypes.any(|from| self.target_of(from).is_some()) => {
                Err(Error::Conversion { from, to })
            }
            _ => Ok(()),
        }
    }
}
