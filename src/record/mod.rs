//! Records: small immutable statements that an operation on some inputs gave a result.
//!
//! Invariant: a record's bytes depend on its content alone. Time, author and path are git's to
//! keep, so the same build made on two branches is the same file and cannot conflict.

mod artifact;
mod duel;
mod finding;
mod id;
mod score;
mod set;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use artifact::*;
pub use duel::*;
pub use finding::*;
pub use id::*;
pub use score::*;
pub use set::RecordSet;

use crate::{Error, Result};

/// The record format that this version writes, and the newest that it reads.
pub const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Bytes that came from outside, through `add`, `commit` or `import`.
    Import,
    Battery,
    Merge,
    Convert,
    Calibrate,
    Quantize,
    Fuse,
    Graft,
    /// A reference that later builds are compared with.
    Golden,
    /// The tensors by which a build missed its golden reference.
    Difference,
    Verify,
    Review,
    GoldenCheck,
    /// What a model answered to a battery's tasks.
    Complete,
    Eval,
    Duel,
    Waive,
}

/// What a variant without fields is called in JSON.
pub fn variant_name(value: &impl Serialize) -> String {
    to_json(value).as_str().unwrap_or_default().to_owned()
}

impl Operation {
    pub fn name(self) -> String {
        variant_name(&self)
    }
}

/// What an input was to the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// An ancestor that the user named.
    Parent,
    /// What an artifact was built from.
    Source,
    /// What a finding is about.
    Subject,
    Battery,
    /// What KLD or a golden check was measured against.
    Reference,
    /// A finding or data that another finding rests on.
    Evidence,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub role: Role,
    /// The artifact. For evidence, the artifact that the finding is about.
    pub id: ArtifactId,
    /// Naming the record as well keeps lineage acyclic when two operations give the same bytes.
    pub record: RecordId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "scores are the most common records, so a box would save nothing")]
pub enum Product {
    Artifact(Artifact),
    Verification(Verification),
    Review(Review),
    Comparison(Comparison),
    Score(Score),
    Duel(Duel),
    Waiver(Waiver),
}

/// The content of a record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub operation: Operation,
    pub inputs: Vec<Input>,
    pub parameters: Value,
    /// Present when running the operation again would give the same result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<RecipeId>,
    pub result: Product,
}

/// A statement with the id and the bytes that were checked to belong to it.
#[derive(Debug)]
pub struct Record {
    id: RecordId,
    statement: Statement,
    bytes: Vec<u8>,
}

impl std::ops::Deref for Record {
    type Target = Statement;

    fn deref(&self) -> &Statement {
        &self.statement
    }
}

impl Record {
    pub fn new(statement: Statement) -> Self {
        let mut json = to_json(&statement);
        json["scruple"] = FORMAT.into();
        let id = RecordId::from(hash_json(&json));
        json["id"] = id.to_string().into();
        let bytes = format!("{:#}\n", to_json(&json)).into_bytes();
        Self { id, statement, bytes }
    }

    /// For bytes that came from outside, perhaps from a Hub address.
    pub fn of_import(artifact: Artifact, origin: Option<&String>, parents: &[Input]) -> Self {
        let parameters = origin.map_or(json!({}), |origin| json!({ "source": origin }));
        let (operation, result) = (Operation::Import, Product::Artifact(artifact));
        Self::new(Statement { operation, inputs: parents.into(), parameters, recipe: None, result })
    }

    /// Whether these bytes claim to be a record. Other programs write `.meta.json` files too.
    pub fn is_claimed_by(bytes: &[u8]) -> bool {
        const MARK: &[u8] = b"\"scruple\":";
        bytes.windows(MARK.len()).rev().any(|window| window == MARK)
    }

    /// Whether a later scruple wrote these bytes.
    pub fn is_newer(bytes: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Versioned {
            scruple: u64,
        }
        serde_json::from_slice(bytes).is_ok_and(|record: Versioned| record.scruple > FORMAT)
    }

    /// Parses a record file and checks its id. `name` is for messages.
    pub fn parse(bytes: Vec<u8>, name: &str) -> Result<Self> {
        let invalid = |cause: String| {
            Error::input(format!("{name} is not a valid record"))
                .cause(cause)
                .hint("records are never edited by hand; restore the file with `git restore`")
        };
        let mut json: Value = serde_json::from_slice(&bytes).map_err(|error| invalid(error.to_string()))?;
        match json["scruple"].as_u64() {
            Some(FORMAT) => {}
            Some(newer) if newer > FORMAT => {
                return Err(Error::input(format!("{name} has record format {newer}, but this scruple reads {FORMAT}"))
                    .hint("upgrade scruple"));
            }
            _ => return Err(invalid("it states no format version".into())),
        }
        let stated = json.as_object_mut().and_then(|fields| fields.remove("id"));
        json.sort_all_objects();
        let id = RecordId::from(blake3::hash(json.to_string().as_bytes()));
        if stated.as_ref().and_then(Value::as_str).and_then(RecordId::parse) != Some(id) {
            return Err(invalid("its content does not hash to its id".into()));
        }
        let statement: Statement = serde_json::from_value(json).map_err(|error| invalid(error.to_string()))?;
        match &statement.result {
            Product::Artifact(artifact) => artifact.validate(),
            _ if statement.input(Role::Subject).is_none() => Err("it is a finding with no subject".into()),
            Product::Score(score) => score.validate(),
            Product::Duel(duel) if duel.columns.is_empty() => Err("it is a duel with no column".into()),
            _ => Ok(()),
        }
        .map_err(invalid)?;
        Ok(Self { id, statement, bytes })
    }

    pub fn id(&self) -> RecordId {
        self.id
    }

    /// The record's file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// This record as an input to another.
    pub fn as_input(&self, role: Role) -> Input {
        Input { role, id: self.about(), record: self.id }
    }
}

impl Statement {
    /// One that has no recipe key.
    pub fn new(operation: Operation, inputs: Vec<Input>, parameters: Value, result: Product) -> Self {
        Self { operation, inputs, parameters, recipe: None, result }
    }

    pub fn artifact(&self) -> Option<&Artifact> {
        match &self.result {
            Product::Artifact(artifact) => Some(artifact),
            _ => None,
        }
    }

    pub fn input(&self, role: Role) -> Option<&Input> {
        self.inputs.iter().find(|input| input.role == role)
    }

    /// The artifact that this record made or, for a finding, its first subject.
    pub fn about(&self) -> ArtifactId {
        match self.artifact() {
            Some(artifact) => artifact.id,
            None => self.input(Role::Subject).expect("a finding has a subject").id,
        }
    }
}

/// The key that answers "has this been done already?". `version` changes with the algorithm.
pub fn recipe_id(operation: Operation, version: u32, parameters: &Value, inputs: &[Input]) -> RecipeId {
    let inputs: Vec<_> = inputs.iter().map(|input| input.id).collect();
    hash_json(&(operation, version, parameters, inputs)).into()
}
