//! Accounts for the steps, memory and recursion depth of one render.
//!
//! Every string, list and map is created through the budget, so that no allocation is missed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::error::ErrorKind;
use crate::limits::{LimitExceeded, MAX_DEPTH, MAX_MEMORY_BYTES, MAX_STEPS, MAX_STRING_BYTES};
use crate::value::{GoMap, GoString, Value};

const SCANNED_BYTES_PER_STEP: usize = 16;
const DECODED_BYTES_PER_STEP: usize = 4;
const ALLOCATION_OVERHEAD_BYTES: usize = 32;
/// The first node of a B-tree has capacity for eleven entries.
const MAP_OVERHEAD_BYTES: usize = 600;
/// The later nodes of a B-tree may be half empty.
const MAP_ENTRY_BYTES: usize = 2 * size_of::<(GoString, Value)>();

/// The resources that a render has used. It also owns every list and map of the render.
#[derive(Default)]
pub(crate) struct RenderBudget {
    step_count: Cell<usize>,
    allocated_bytes: Cell<usize>,
    depth: Cell<usize>,
    lists: RefCell<Vec<Rc<[Value]>>>,
    maps: RefCell<Vec<Rc<GoMap>>>,
}

impl RenderBudget {
    pub(crate) fn charge_steps(&self, count: usize) -> Result<(), LimitExceeded> {
        charge_counter(&self.step_count, count, MAX_STEPS, LimitExceeded::Steps)
    }

    /// Charges for one pass over `bytes` at the speed of a copy, a search or a hash.
    pub(crate) fn charge_scan(&self, bytes: &[u8]) -> Result<(), LimitExceeded> {
        self.charge_steps(bytes.len() / SCANNED_BYTES_PER_STEP)
    }

    /// Charges for a slower pass over `bytes`, which decodes each character.
    pub(crate) fn charge_decode(&self, bytes: &[u8]) -> Result<(), LimitExceeded> {
        self.charge_steps(bytes.len() / DECODED_BYTES_PER_STEP)
    }

    pub(crate) fn charge_memory(&self, byte_count: usize) -> Result<(), LimitExceeded> {
        charge_counter(
            &self.allocated_bytes,
            byte_count,
            MAX_MEMORY_BYTES,
            LimitExceeded::Memory,
        )
    }

    /// Charges for one level of recursion, until the returned guard is dropped.
    pub(crate) fn enter_level(&self) -> Result<DepthGuard<'_>, LimitExceeded> {
        self.charge_steps(1)?;
        charge_counter(&self.depth, 1, MAX_DEPTH, LimitExceeded::Depth)?;
        Ok(DepthGuard { depth: &self.depth })
    }

    pub(crate) fn new_bytes(&self, bytes: impl AsRef<[u8]>) -> Result<GoString, LimitExceeded> {
        let bytes = bytes.as_ref();
        if bytes.len() > MAX_STRING_BYTES {
            return Err(LimitExceeded::String);
        }
        self.charge_memory(ALLOCATION_OVERHEAD_BYTES + bytes.len())?;
        Ok(bytes.into())
    }

    pub(crate) fn new_string(&self, bytes: impl AsRef<[u8]>) -> Result<Value, ErrorKind> {
        Ok(Value::String(self.new_bytes(bytes)?))
    }

    /// Builds a string incrementally, for a result that may be many times larger than its inputs.
    pub(crate) fn build_string(
        &self,
        write: impl FnOnce(&mut OutputBuffer) -> Result<(), ErrorKind>,
    ) -> Result<Value, ErrorKind> {
        let mut output = OutputBuffer::new(self);
        write(&mut output)?;
        self.charge_memory(ALLOCATION_OVERHEAD_BYTES)?;
        Ok(Value::String(output.bytes.into()))
    }

    pub(crate) fn new_list(
        &self,
        items: impl IntoIterator<Item = Value>,
    ) -> Result<Value, ErrorKind> {
        self.try_new_list(items.into_iter().map(Ok))
    }

    pub(crate) fn new_string_list(
        &self,
        items: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Value, ErrorKind> {
        self.try_new_list(items.into_iter().map(|item| self.new_string(item)))
    }

    pub(crate) fn try_new_list(
        &self,
        items: impl IntoIterator<Item = Result<Value, ErrorKind>>,
    ) -> Result<Value, ErrorKind> {
        self.charge_memory(ALLOCATION_OVERHEAD_BYTES)?;
        let mut values = Vec::new();
        for item in items {
            self.charge_steps(1)?;
            self.charge_memory(size_of::<Value>())?;
            values.push(item?);
        }
        let list: Rc<[Value]> = values.into();
        self.lists.borrow_mut().push(list.clone());
        Ok(Value::List(Some(list)))
    }

    /// Creates an empty map, in which a missing key evaluates to `zero_value`.
    pub(crate) fn new_map(&self, zero_value: Value) -> Result<Rc<GoMap>, LimitExceeded> {
        self.charge_memory(MAP_OVERHEAD_BYTES)?;
        let map = Rc::new(GoMap {
            entries: RefCell::default(),
            zero_value,
        });
        self.maps.borrow_mut().push(map.clone());
        Ok(map)
    }

    pub(crate) fn insert_entry(
        &self,
        map: &GoMap,
        key: GoString,
        value: Value,
    ) -> Result<(), LimitExceeded> {
        self.charge_steps(1)?;
        self.charge_scan(&key)?;
        self.charge_memory(MAP_ENTRY_BYTES)?;
        map.entries.borrow_mut().insert(key, value);
        Ok(())
    }

    /// Returns a sorted copy of the entries, so that `map` can be modified during iteration.
    pub(crate) fn copy_entries(
        &self,
        map: &GoMap,
    ) -> Result<Vec<(GoString, Value)>, LimitExceeded> {
        let entries = map.entries.borrow();
        self.charge_steps(entries.len())?;
        Ok(entries
            .iter()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect())
    }
}

/// With plain reference counting, a map that contains itself would leak, and dropping a deeply
/// nested value would overflow the stack.
///
/// The budget references every container, and a list can contain only older lists. Clearing the
/// maps and then dropping the lists from newest to oldest therefore frees one container at a time.
impl Drop for RenderBudget {
    fn drop(&mut self) {
        for map in self.maps.get_mut() {
            map.entries.borrow_mut().clear();
        }
        while let Some(list) = self.lists.get_mut().pop() {
            drop(list);
        }
    }
}

/// Adds `amount` to `counter`, and returns `error` if the total exceeds `max`.
fn charge_counter(
    counter: &Cell<usize>,
    amount: usize,
    max: usize,
    error: LimitExceeded,
) -> Result<(), LimitExceeded> {
    let total = counter.get().saturating_add(amount);
    counter.set(total);
    if total > max { Err(error) } else { Ok(()) }
}

/// Leaves one level of recursion when it is dropped.
pub(crate) struct DepthGuard<'a> {
    depth: &'a Cell<usize>,
}

impl Drop for DepthGuard<'_> {
    fn drop(&mut self) {
        self.depth.set(self.depth.get() - 1);
    }
}

/// A byte buffer that charges the budget before each write.
pub(crate) struct OutputBuffer<'a> {
    pub(crate) budget: &'a RenderBudget,
    bytes: Vec<u8>,
}

impl<'a> OutputBuffer<'a> {
    pub(crate) fn new(budget: &'a RenderBudget) -> Self {
        Self {
            budget,
            bytes: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), ErrorKind> {
        self.push_repeated(bytes, 1)
    }

    pub(crate) fn push_repeated(
        &mut self,
        bytes: impl AsRef<[u8]>,
        count: usize,
    ) -> Result<(), ErrorKind> {
        let bytes = bytes.as_ref();
        let byte_count = bytes.len().saturating_mul(count);
        if byte_count > MAX_STRING_BYTES - self.bytes.len() {
            return Err(LimitExceeded::String.into());
        }
        self.budget.charge_memory(byte_count)?;
        match count {
            1 => self.bytes.extend_from_slice(bytes),
            _ => self.bytes.append(&mut bytes.repeat(count)),
        }
        Ok(())
    }

    /// Calls `write_item` for each of `items`, and writes `separator` between them.
    pub(crate) fn push_joined<T>(
        &mut self,
        separator: impl AsRef<[u8]>,
        items: impl IntoIterator<Item = T>,
        mut write_item: impl FnMut(&mut Self, T) -> Result<(), ErrorKind>,
    ) -> Result<(), ErrorKind> {
        for (index, item) in items.into_iter().enumerate() {
            self.budget.charge_steps(1)?;
            if index > 0 {
                self.push(&separator)?;
            }
            write_item(self, item)?;
        }
        Ok(())
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
