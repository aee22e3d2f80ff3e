//! Reads the part of Python's pickle format that `torch.save` uses for a state dictionary.
//!
//! Invariant: nothing in the file is ever run. A pickle can name any function to call; here the
//! few names that describe tensors are recognized, and any other ends the reading.

use std::collections::HashMap;

use crate::format::cursor::Cursor;
use crate::format::layout::{Parsed, Refusal};
use crate::tensor::Dtype;

/// About 100,000 tensors take a tenth of this.
const MAX_OBJECTS: usize = 1 << 23;

/// Objects refer to each other by position, so neither depth nor cycles can do harm.
pub type Handle = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Callable {
    OrderedDict,
    Tensor,
    /// Takes the dtype as an argument, for the types that have no storage class.
    TypedTensor,
    Parameter,
}

pub enum Object {
    /// None, a boolean or a float.
    Plain,
    Integer(i64),
    Text(String),
    Sequence(Vec<Handle>),
    Dictionary(Vec<(Handle, Handle)>),
    Callable(Callable),
    /// A storage class or a dtype.
    Type(Dtype),
    /// The description of a storage that lies outside the pickle.
    Storage(Handle),
    /// The arguments of a call that would rebuild a tensor.
    Tensor(Callable, Handle),
}

const TYPES: [(&str, &str, Dtype); 18] = [
    ("DoubleStorage", "float64", Dtype::F64),
    ("FloatStorage", "float32", Dtype::F32),
    ("HalfStorage", "float16", Dtype::F16),
    ("BFloat16Storage", "bfloat16", Dtype::BF16),
    ("LongStorage", "int64", Dtype::I64),
    ("IntStorage", "int32", Dtype::I32),
    ("ShortStorage", "int16", Dtype::I16),
    ("CharStorage", "int8", Dtype::I8),
    ("ByteStorage", "uint8", Dtype::U8),
    ("UntypedStorage", "uint8", Dtype::U8),
    ("BoolStorage", "bool", Dtype::BOOL),
    ("ComplexFloatStorage", "complex64", Dtype::C64),
    ("uint16", "uint16", Dtype::U16),
    ("uint32", "uint32", Dtype::U32),
    ("uint64", "uint64", Dtype::U64),
    ("float8_e4m3fn", "float8_e4m3fn", Dtype::F8_E4M3),
    ("float8_e5m2", "float8_e5m2", Dtype::F8_E5M2),
    ("float8_e8m0fnu", "float8_e8m0fnu", Dtype::F8_E8M0),
];

fn global(module: &str, name: &str) -> Parsed<Object> {
    let dtype = TYPES.iter().find(|(storage, dtype, _)| [*storage, *dtype].contains(&name));
    Ok(match (module, name, dtype) {
        ("collections", "OrderedDict", _) => Object::Callable(Callable::OrderedDict),
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Object::Callable(Callable::Tensor),
        ("torch._utils", "_rebuild_tensor_v3", _) => Object::Callable(Callable::TypedTensor),
        ("torch._utils", "_rebuild_parameter", _) => Object::Callable(Callable::Parameter),
        ("torch" | "torch.storage", _, Some(&(.., dtype))) => Object::Type(dtype),
        _ => {
            return Err(Refusal::Unsupported(format!(
                "loading it would run {module}.{name}, and scruple runs no code from a file"
            )));
        }
    })
}

fn broken() -> Refusal {
    Refusal::Malformed("its pickle is not well formed".into())
}

#[derive(Default)]
pub struct Pickle {
    pub objects: Vec<Object>,
    stack: Vec<Handle>,
    marks: Vec<usize>,
    memo: HashMap<u64, Handle>,
}

impl Pickle {
    /// Reads up to the stop code, and returns the objects with the one at their root.
    pub fn read(cursor: &mut Cursor) -> Parsed<(Self, Handle)> {
        let mut pickle = Self::default();
        loop {
            match cursor.number(1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                code => pickle.step(code, cursor)?,
            }
            if pickle.objects.len() + pickle.stack.len() + pickle.marks.len() + pickle.memo.len() > 2 * MAX_OBJECTS {
                return Err(Refusal::Unsupported(format!("its pickle holds over {MAX_OBJECTS} objects")));
            }
        }
    }

    fn pop(&mut self) -> Parsed<Handle> {
        self.stack.pop().ok_or_else(broken)
    }

    fn pop_last(&mut self, count: usize) -> Parsed<Vec<Handle>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(broken)?))
    }

    fn pop_marked(&mut self) -> Parsed<Vec<Handle>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or_else(broken)?;
        self.pop_last(count)
    }

    fn top(&self) -> Parsed<Handle> {
        self.stack.last().copied().ok_or_else(broken)
    }

    /// Adds items to the list or dictionary on top of the stack.
    fn extend(&mut self, items: Vec<Handle>) -> Parsed<()> {
        let top = self.top()?;
        match &mut self.objects[top] {
            Object::Sequence(list) => list.extend(items),
            Object::Dictionary(pairs) => pairs.extend(items.as_chunks().0.iter().map(|&[key, value]| (key, value))),
            _ => return Err(broken()),
        }
        Ok(())
    }

    fn step(&mut self, code: u8, cursor: &mut Cursor) -> Parsed<()> {
        let text = |cursor: &mut Cursor, width| -> Parsed<Object> {
            let len = cursor.number(width)?;
            Ok(Object::Text(String::from_utf8_lossy(cursor.take(len)?).into()))
        };
        let object = match code {
            // The protocol version, and a frame's length.
            0x80 => return cursor.number(1).map(drop),
            0x95 => return cursor.number(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let slot = if code == 0x94 {
                    self.memo.len() as u64
                } else {
                    cursor.number(if code == b'q' { 1 } else { 4 })?
                };
                return self.top().map(|top| _ = self.memo.insert(slot, top));
            }
            b'h' | b'j' => {
                let slot = cursor.number(if code == b'h' { 1 } else { 4 })?;
                return self.memo.get(&slot).map(|&handle| self.stack.push(handle)).ok_or_else(broken);
            }
            b'a' => return self.pop_last(1).and_then(|items| self.extend(items)),
            b's' => return self.pop_last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' => return self.pop_marked().and_then(|items| self.extend(items)),
            // An object's attributes. A state dictionary keeps only version numbers there.
            b'b' => return self.pop().map(drop),

            b'N' | 0x88 | 0x89 => Object::Plain,
            b'G' => cursor.number(8).map(|_| Object::Plain)?,
            b'K' => Object::Integer(cursor.number(1)? as i64),
            b'M' => Object::Integer(cursor.number(2)? as i64),
            b'J' => Object::Integer((cursor.number(4)? as i32).into()),
            0x8a => match cursor.number(1)? as usize {
                width @ 1..=8 => {
                    Object::Integer((cursor.number(width)? << (64 - 8 * width)).cast_signed() >> (64 - 8 * width))
                }
                width => cursor.take(width as u64).map(|_| Object::Plain)?,
            },
            b'U' | 0x8c => text(cursor, 1)?,
            b'T' | b'X' => text(cursor, 4)?,
            b')' | b']' => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop_last(usize::from(code - 0x84))?),
            b't' => Object::Sequence(self.pop_marked()?),
            b'}' => Object::Dictionary(Vec::new()),
            b'Q' => Object::Storage(self.pop()?),
            b'c' => global(&cursor.line()?, &cursor.line()?)?,
            0x93 => match self.pop_last(2)?.iter().map(|&part| self.text(part)).collect::<Vec<_>>()[..] {
                [Some(module), Some(name)] => global(module, name)?,
                _ => return Err(broken()),
            },
            b'R' => {
                let (arguments, callable) = (self.pop()?, self.pop()?);
                match (&self.objects[callable], self.items(arguments)) {
                    (Object::Callable(Callable::OrderedDict), []) => Object::Dictionary(Vec::new()),
                    (Object::Callable(Callable::Parameter), &[tensor, ..]) => {
                        self.stack.push(tensor);
                        return Ok(());
                    }
                    (&Object::Callable(kind @ (Callable::Tensor | Callable::TypedTensor)), _) => {
                        Object::Tensor(kind, arguments)
                    }
                    _ => return Err(Refusal::Unsupported("its pickle makes a call that describes no tensor".into())),
                }
            }
            _ => {
                return Err(Refusal::Unsupported(format!(
                    "its pickle uses the code {code:#04x}, which a state dictionary does not need"
                )));
            }
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    pub fn text(&self, handle: Handle) -> Option<&str> {
        if let Object::Text(text) = &self.objects[handle] { Some(text) } else { None }
    }

    pub fn count(&self, handle: Handle) -> Option<usize> {
        if let Object::Integer(number) = self.objects[handle] { number.try_into().ok() } else { None }
    }

    pub fn dtype(&self, handle: Handle) -> Option<Dtype> {
        if let Object::Type(dtype) = self.objects[handle] { Some(dtype) } else { None }
    }

    /// The items of a tuple or list; nothing for other objects.
    pub fn items(&self, handle: Handle) -> &[Handle] {
        if let Object::Sequence(items) = &self.objects[handle] { items } else { &[] }
    }
}
