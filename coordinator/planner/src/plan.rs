//! What the planner hands to the executor.
//!
//! A plan is a tree of SQL fragments, so PostgreSQL evaluates every expression. Routing is resolved at execution, so
//! one cached plan serves all parameters.

use crate::indexed::Indexed;
use crate::ordinal::Locator;
use crate::skipping::Filter;
use howdah_common::ids::{ColocationId, NamespaceId, TableId};
use std::sync::Arc;

/// How to run one `SELECT`, `INSERT`, `UPDATE`, `DELETE` or `MERGE`.
///
/// The client is told the column names and types that PostgreSQL gives the original text, so a plan's rows must have
/// those types, and may have any names.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub step: Step,
    /// A way through global indexes, which is tried before `step`.
    pub indexed: Option<Box<Indexed>>,
    pub command: Command,
    /// Values that the executor appends to the statement's own parameters.
    pub supplied: Vec<Supplied>,
    /// How many parameters the statement has of its own.
    pub own_parameters: usize,
    /// The statement names nothing that is distributed or hidden, so the home group can run its text unchanged.
    /// `step` then differs from that text only by the supplied clock.
    pub is_plain: bool,
    pub effects: Effects,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Select,
    Insert,
    Update,
    Delete,
    Merge,
    Call,
}

impl Command {
    pub fn access_on_one_shard(self) -> Access {
        if self == Command::Select { Access::Read } else { Access::TopLevelWrite }
    }
}

/// What a statement may do besides returning rows and writing its target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    /// It may run code that the planner cannot see (a user's function, trigger, policy, default or check), or a
    /// built-in function with side effects. So it may write, and may leave state on its connection.
    pub opaque: bool,
    /// It locks rows or has a data-modifying CTE.
    pub locks_rows: bool,
    /// The reference tables that it names as a target. Only the home group's copies are written by `step`.
    pub reference_targets: Vec<TableId>,
    /// It may change the entries of a global index, which the coordinator must then apply.
    pub changes_indexes: bool,
    /// What fires the statement triggers of the distributed tables that it writes.
    pub firings: crate::Firings,
    /// It may change settings, by `set_config` or through a function whose source does.
    pub settings: Option<SettingChanges>,
    /// It calls `nextval`, `setval`, `currval` or `lastval` in the home group.
    pub uses_sequences: bool,
    /// It calls a function, such as `create_distributed_table`, that leaves requests for the coordinator.
    pub administers: bool,
    /// That function distributes or alters a table.
    pub changes_tables: bool,
    /// It reads a view, such as `citus_shards`, whose rows the coordinator provides.
    pub reads_metadata: bool,
    /// What the coordinator provides for that.
    pub provisions: Vec<crate::Provision>,
    /// It reads `citus_stat_activity` or `citus_lock_waits`, whose rows it provides without waiting for any lock.
    pub reads_activity: bool,
    /// It calls `pg_reload_conf`, which the other groups must then do too.
    pub reloads_settings: bool,
    /// A literal such as `'today'` is fixed when the text is parsed, so nothing prepared from it may be reused.
    pub parse_time_literals: bool,
    pub code: crate::CodeEffects,
}

/// Which settings to read back after a statement.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SettingChanges {
    pub names: Vec<String>,
    /// Parameters whose values are names.
    pub parameters: Vec<usize>,
    /// Some name is computed, so every setting that PostgreSQL lists must be checked too.
    pub computed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supplied {
    /// A `timestamptz`: the transaction's `now()`. NULL where the group's own `now()` is that value.
    TransactionTime,
    /// A `timestamptz`: when the coordinator received the statement.
    StatementTime,
    /// A `bigint`: the next value of this sequence of the home group. Values are drawn in the order of the list.
    NextValue { sequence: u32 },
    /// A `text` that starts as NULL. The step that names it sets it before each use.
    Variable,
    /// An `int4`: the position of an append table's shard that has room for so many rows.
    OpenShard { table: Appended, rows: usize },
}

/// An append table that takes new rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub id: TableId,
    pub namespace: NamespaceId,
    pub colocation: ColocationId,
}

/// One step of a distributed plan. Rows stream from the leaves to the client.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Delivers every input and then runs the fragment. Rows of different shards interleave in any order.
    Run(Fragment),
    /// Runs `sql` on one shard if every key falls in it, which keeps the order of its rows. Else runs `otherwise`.
    IfOneShard {
        colocation: ColocationId,
        keys: Keys,
        sql: Sql,
        inputs: Vec<Input>,
        otherwise: Box<Step>,
    },
    /// Runs `head`, the comma-separated rows whose key a shard owns, and `tail`, on each shard that owns one.
    /// `keys` has one value for each row. Runs `otherwise` if a key cannot be hashed.
    InsertRows {
        colocation: ColocationId,
        keys: Keys,
        head: Sql,
        rows: Vec<Sql>,
        tail: Sql,
        otherwise: Box<Step>,
    },
    /// Runs `step` if the two parameters of each pair have one value. Else runs `otherwise`.
    IfEqual {
        pairs: Vec<(usize, usize)>,
        step: Box<Step>,
        otherwise: Box<Step>,
    },
    /// Fails with `0A000`. It stands where only some parameter values are refused.
    Refuse {
        what: String,
        hint: String,
    },
    /// Runs each stage to its end, in order and in one transaction, and then `last`.
    Staged {
        stages: Vec<Arc<Stage>>,
        last: Box<Step>,
    },
    /// The rows of a stage that has run. It stands only as the source of an input.
    Kept(Arc<Stage>),
    CurrentOf(Box<CurrentOf>),
    /// Runs the read `step` with one snapshot for all its fragments, however deep. Whole inputs with equal sources are
    /// computed once. Runs `otherwise` if a schema change comes between its snapshot and its locks.
    Spread {
        step: Box<Step>,
        otherwise: Box<Step>,
    },
    Retained(Box<Retained>),
}

/// A statement that reads tables in several steps, each of which `READ COMMITTED` would give another snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Retained {
    /// Runs while each group retains one snapshot. Reads see that, unless they [`Sql::consults_retained`] themselves.
    pub step: Step,
    /// Parsing it locks the tables.
    pub locks: String,
    /// For a transaction whose own snapshot lasts.
    pub otherwise: Step,
}

/// An `UPDATE` or `DELETE` of a cursor's current row. It runs on that row's shard.
#[derive(Clone, Debug, PartialEq)]
pub struct CurrentOf {
    pub cursor: String,
    pub table: TableId,
    pub colocation: ColocationId,
    /// For a cursor that is open on the shard itself.
    pub write: Fragment,
    /// Its SQL for a cursor over gathered rows, which finds the row by the `ctid` that it had there.
    pub by_row: Sql,
    /// The variable that holds that `ctid`.
    pub row: usize,
}

/// Work whose rows are kept for later steps.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// Unique in its plan.
    pub number: usize,
    pub work: StageWork,
    /// If any stage is counted, the command tag has the sum of their row counts instead of the last step's.
    pub is_counted: bool,
    /// Its rows are for this table. The executor finds each a shard, whose position replaces the row's last column.
    pub appends_to: Option<Appended>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StageWork {
    Read(Input),
    /// `like` reads the columns of its `RETURNING`, and is asked only for their types. Without it no rows are kept.
    Write {
        step: Step,
        like: Option<Input>,
    },
    Lock(Locking),
}

impl StageWork {
    pub fn steps(&self) -> Vec<&Step> {
        match self {
            StageWork::Read(Input { source: step, .. }) | StageWork::Write { step, .. } => vec![step],
            StageWork::Lock(locking) => vec![&locking.candidates, &locking.lock.source],
        }
    }
}

impl Stage {
    /// An input that has the columns of the rows that it keeps.
    pub fn rows(&self) -> Option<&Input> {
        match &self.work {
            StageWork::Read(rows) | StageWork::Lock(Locking { lock: rows, .. }) => Some(rows),
            StageWork::Write { like, .. } => like.as_ref(),
        }
    }
}

/// Locks the first rows of an order that spans shards, and no others.
///
/// Candidates are read without locks and then locked in that order, until enough of them have been.
#[derive(Clone, Debug, PartialEq)]
pub struct Locking {
    /// Gives each candidate's key hash and `ctid`, and the number of rows to lock.
    pub candidates: Step,
    /// The variable that says how many more candidates than that to read.
    pub spare: usize,
    /// A fragment for one shard at a time, which locks and returns the candidates that still qualify. Its last column is
    /// their `ctid` as text.
    pub lock: Input,
    /// The variable that holds the array of their `ctid`s.
    pub rows: usize,
    pub skips_locked: bool,
    /// Clients rely on the order of the locks to avoid deadlocks.
    pub is_ordered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fragment {
    pub target: Target,
    /// One statement with no semicolon or trailing comment. For several shards of a group, the executor joins the
    /// copies into one statement: a read as `(…) UNION ALL (…)`, a write as `WITH … AS (… RETURNING …)`.
    pub sql: Sql,
    pub access: Access,
    /// Inputs that are reads with no inputs of their own are all read in one snapshot.
    pub inputs: Vec<Input>,
    /// A condition that each group evaluates after its shards' rows, in their snapshot. It is never true, and fails
    /// with `40001` if a row that they passed over as deleted has moved to another shard.
    pub recheck: Option<Sql>,
    /// Present if `sql` only sorts and cuts its one input. Rows for the client can then bypass it.
    pub merge: Option<Box<Merge>>,
}

/// Each group sorts its own rows, and the coordinator interleaves them as they come.
#[derive(Clone, Debug, PartialEq)]
pub struct Merge {
    /// They stand around a group's rows of the input. The result has the keys and then the client's columns.
    pub head: Sql,
    pub tail: Sql,
    pub keys: Vec<SortKey>,
    /// How many columns the client gets.
    pub width: usize,
    pub count: Option<RowCount>,
    pub offset: Option<RowCount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortKey {
    /// A position among the input's columns.
    pub column: usize,
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowCount {
    Constant(u64),
    Parameter(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// An `INSERT`, `UPDATE` or `DELETE`, with or without a `RETURNING` list.
    Write {
        returning: bool,
    },
    /// A write that cannot stand inside `WITH`, such as `MERGE`, so each shard gets a statement of its own.
    TopLevelWrite,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Home,
    /// Any one group: the fragment reads only inputs and reference tables.
    AnyGroup,
    /// Every group, each with a share of the hashes. The fragment reads only inputs and reference tables.
    Buckets,
    /// Each shard that owns one of `keys`, or all of them. At least one shard runs, even when no key is given.
    Shards {
        colocation: ColocationId,
        keys: Option<Keys>,
        /// A shard that fails one of them gives no rows, and need not run.
        filters: Vec<Filter>,
    },
}

impl Target {
    pub fn all_shards(colocation: ColocationId) -> Target {
        Target::Shards { colocation, keys: None, filters: Vec::new() }
    }
}

/// Rows that enter a fragment where its SQL says [`Part::Input`].
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub source: Step,
    /// The names under which the fragment sees the source's columns. The executor asks PostgreSQL for their types
    /// and collations, and refuses pseudo-types such as `record`.
    pub columns: Vec<String>,
    pub delivery: Delivery,
    /// The column by which the fragment finds rows again and again. Many rows get an index on it.
    pub probed: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Every copy of the fragment sees every row.
    Whole,
    /// The source has one more column after `columns`, an `int4` hash that is never NULL. Each shard sees the rows
    /// in its range, in the source's order, and a shard with none does not run.
    ByHash,
    /// The same for shards or buckets, but in any order, and every copy runs: no shard is pruned.
    Partitioned,
}

/// SQL text with holes that are filled for each task.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sql(pub Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// The name of the hidden schema in which the task's shard keeps this user schema's tables.
    ShardSchema(NamespaceId),
    /// A parameter, counted from 0 over the statement's own and then the supplied ones. It has the type that
    /// PostgreSQL gave it in the original text.
    Parameter(usize),
    /// A parenthesised `SELECT` of one of the fragment's inputs. It needs an alias.
    Input(usize),
    /// The parenthesised `UNION ALL` of this read over a group's shards. It needs an alias. A fragment that has one runs
    /// once in each group, and outside it sees the rows of all those shards in an input that is divided.
    EachShard(Sql),
    /// An expression that gives the text of this read, with the values of its parameters, for the retained snapshot.
    Quoted(Sql),
}

impl Sql {
    pub fn runs_per_group(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::EachShard(_)))
    }

    /// Whether it writes or locks rows, and so has a snapshot of its own beside the retained one.
    pub fn consults_retained(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Quoted(_)))
    }

    /// Calls `visit` on every part that holds no others.
    pub(crate) fn for_each_part(&mut self, visit: &mut dyn FnMut(&mut Part)) {
        for part in &mut self.0 {
            match part {
                Part::EachShard(inner) | Part::Quoted(inner) => inner.for_each_part(visit),
                part => visit(part),
            }
        }
    }
}

/// Values of a shard key.
#[derive(Clone, Debug, PartialEq)]
pub struct Keys {
    /// The key column's type, or its base type.
    pub key_type: u32,
    pub values: Vec<KeyValue>,
    pub locator: Locator,
    /// Some value is stored in a `varchar(n)` column, which may cut its trailing spaces.
    pub may_be_cut: bool,
    /// Asks any group for the hashes that the coordinator cannot work out: one `int4` row for each key, in order.
    /// A NULL means that the key says nothing about the shard.
    pub hashes: Option<Sql>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeyValue {
    /// A constant whose hash is known.
    Hashed(i32),
    Parameter(usize),
    /// Each element of an array parameter.
    ArrayParameter(usize),
    /// A supplied parameter that holds the position itself.
    Position(usize),
    /// Only PostgreSQL can evaluate it.
    Computed,
}

/// A bound parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// The type's object id in the home group.
    pub type_id: u32,
    pub binary: bool,
    pub value: Option<bytes::Bytes>,
}
