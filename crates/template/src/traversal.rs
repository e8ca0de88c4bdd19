//! Iteration and deep comparison of values, charged to the render budget.

use crate::budget::RenderBudget;
use crate::error::ErrorKind;
use crate::value::Value;

impl Value {
    /// Returns the indexes or keys with their elements, in the order in which `range` visits them.
    pub(crate) fn list_members(
        &self,
        budget: &RenderBudget,
    ) -> Result<Vec<(Self, Self)>, ErrorKind> {
        let count = match self {
            Self::Int(count) => usize::try_from(*count).unwrap_or(0),
            _ => self.get_length().unwrap_or(0),
        };
        budget.charge_steps(count)?;
        budget.charge_memory(count * size_of::<(Self, Self)>())?;

        let indexes = (0..).map(Self::Int).take(count);
        match self {
            Self::Nil | Self::List(None) => Ok(Vec::new()),
            Self::Int(_) => Ok(indexes.clone().zip(indexes).collect()),
            Self::List(Some(items)) => Ok(indexes.zip(items.iter().cloned()).collect()),
            Self::Map(map) => {
                let entries = budget.copy_entries(map)?.into_iter();
                Ok(entries
                    .map(|(key, value)| (Self::String(key), value))
                    .collect())
            }
            _ => Err(self.to_type_error("range over")),
        }
    }

    /// Implements Go's `reflect.DeepEqual`. Values of different types are unequal, not an error.
    pub(crate) fn deep_equals(
        &self,
        other: &Self,
        budget: &RenderBudget,
    ) -> Result<bool, ErrorKind> {
        let _depth_guard = budget.enter_level()?;
        Ok(match (self, other) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(left), Self::Bool(right)) => left == right,
            (Self::Int(left), Self::Int(right)) => left == right,
            (Self::Float(left), Self::Float(right)) => left == right,
            (Self::String(left), Self::String(right))
            | (Self::Number(left), Self::Number(right)) => {
                budget.charge_scan(left)?;
                left == right
            }
            (Self::Struct(left), Self::Struct(right)) => std::rc::Rc::ptr_eq(left, right),
            (Self::List(_), Self::List(_)) | (Self::Map(_), Self::Map(_)) => {
                self.has_equal_members(other, budget)?
            }
            _ => false,
        })
    }

    fn has_equal_members(&self, other: &Self, budget: &RenderBudget) -> Result<bool, ErrorKind> {
        if self.get_length() != other.get_length() {
            return Ok(false);
        }
        let members = self.list_members(budget)?;
        let other_members = other.list_members(budget)?;
        for ((key, value), (other_key, other_value)) in members.iter().zip(&other_members) {
            if !key.deep_equals(other_key, budget)? || !value.deep_equals(other_value, budget)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether one of `items` is deeply equal to this value.
    pub(crate) fn is_in_list(
        &self,
        items: &[Self],
        budget: &RenderBudget,
    ) -> Result<bool, ErrorKind> {
        for item in items {
            if self.deep_equals(item, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
