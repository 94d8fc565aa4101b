//! What one function call, operator or cast may do.

use crate::facts::{Code, Facts, Function, FunctionKind, Name, Request};
use crate::plan::{Effects, SettingChanges};
use crate::syntax::tree::{self, child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExpr, AExprKind, FuncCall, SqlValueFunctionOp, TypeName};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub volatile: bool,
    pub aggregate: bool,
    pub returns_set: bool,
    /// Another group would silently give a different result.
    pub needs_home: bool,
    /// It runs a user's code. If that reads an undistributed table in another group, a guard stops it.
    pub prefers_home: bool,
}

impl std::ops::BitOr for Traits {
    type Output = Traits;

    fn bitor(self, other: Traits) -> Traits {
        Traits {
            volatile: self.volatile || other.volatile,
            aggregate: self.aggregate || other.aggregate,
            returns_set: self.returns_set || other.returns_set,
            needs_home: self.needs_home || other.needs_home,
            prefers_home: self.prefers_home || other.prefers_home,
        }
    }
}

impl Traits {
    /// It gives one value, which is the same wherever and however often it is evaluated.
    pub fn is_repeatable(self) -> bool {
        self == Traits::default()
    }

    pub fn wants_home(self) -> bool {
        self.needs_home || self.prefers_home
    }
}

/// The helpers that add up partial sums in their own type, and that widen a value as `avg` does.
pub const SUM_FUNCTION: &str = "howdah.sum";
pub const SUMMAND_FUNCTION: &str = "howdah.summand";

/// Built-in functions that answer from the catalogs, the session or the server, by the start or the end of their names.
const HOME_PREFIXES: &[&str] = &[
    "pg_",
    "_pg_",
    "has_",
    "to_reg",
    "reg",
    "txid_",
    "lo_",
    "acl",
    "inet_client_",
    "inet_server_",
    "brin_",
    "gin_",
    "binary_upgrade_",
    "currtid",
];
const HOME_SUFFIXES: &[&str] = &["_description", "_to_xml", "_to_xmlschema", "_to_xml_and_xmlschema"];
const HOME_NAMES: &[&str] = &[
    "current_query",
    "current_schema",
    "current_schemas",
    "format_type",
    "loread",
    "lowrite",
    "makeaclitem",
    "mxid_age",
    "oidvectortypes",
    "row_security_active",
    "set_config",
    "setseed",
    "ts_rewrite",
    "ts_stat",
];
/// The exceptions to those.
const PORTABLE_PREFIXES: &[&str] = &[
    "regexp_",
    "regr_",
    "pg_sleep",
    "pg_typeof",
    "pg_column_size",
    "pg_size_",
    "pg_collation_for",
    "pg_input_",
    "pg_client_encoding",
    "pg_lsn",
];
pub const ON_OTHER_SESSIONS: &[&str] = &["pg_blocking_pids", "pg_cancel_backend", "pg_terminate_backend"];
const SEQUENCE_FUNCTIONS: &[&str] = &["nextval", "setval", "currval", "lastval"];
const TABLE_FUNCTIONS: &[&str] = &[
    "create_distributed_table",
    "create_distributed_table_concurrently",
    "create_reference_table",
    "create_global_index",
    "create_distributed_function",
    "create_time_partitions",
    "undistribute_table",
    "alter_distributed_table",
    "citus_schema_distribute",
    "citus_schema_undistribute",
];
const SHARD_FUNCTIONS: &[&str] = &[
    "citus_move_shard_placement",
    "citus_copy_shard_placement",
    "citus_split_shard_by_split_points",
    "isolate_tenant_to_new_shard",
    "drop_shard_replica",
];
/// Their values are object ids, which differ between groups. Text search names are looked up alike everywhere.
const HOME_TYPES: &[&str] = &[
    "regclass",
    "regcollation",
    "regnamespace",
    "regoper",
    "regoperator",
    "regproc",
    "regprocedure",
    "regrole",
    "regtype",
];

fn is_home_only(name: &str) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let listed = HOME_NAMES.contains(&name) || SEQUENCE_FUNCTIONS.contains(&name);
    listed || HOME_SUFFIXES.iter().any(|end| name.ends_with(end)) || starts(HOME_PREFIXES) && !starts(PORTABLE_PREFIXES)
}

pub fn type_name(name: &TypeName) -> Name {
    Name::from_parts(&strings(&name.names))
}

fn function_name(call: &FuncCall) -> Name {
    Name::from_parts(&strings(&call.funcname))
}

fn operator_names(node: &NodeEnum) -> Vec<Name> {
    use AExprKind::{AexprBetween, AexprBetweenSym, AexprNotBetween, AexprNotBetweenSym};
    let bare = |symbols: &[&str]| symbols.iter().map(|symbol| Name::new("", symbol)).collect();
    match node {
        NodeEnum::AExpr(expression) => match expression.kind() {
            AexprBetween | AexprBetweenSym => bare(&["<=", ">="]),
            AexprNotBetween | AexprNotBetweenSym => bare(&["<", ">"]),
            _ => vec![Name::from_parts(&strings(&expression.name))],
        },
        NodeEnum::SubLink(link) if !link.oper_name.is_empty() => vec![Name::from_parts(&strings(&link.oper_name))],
        NodeEnum::SubLink(_) | NodeEnum::JoinExpr(_) | NodeEnum::CaseExpr(_) => bare(&["="]),
        _ => Vec::new(),
    }
}

/// Adds the names that one node uses and `facts` lacks.
pub fn request_names(node: &NodeEnum, facts: &Facts, request: &mut Request) {
    request.operators.extend(operator_names(node).into_iter().filter(|name| !facts.operators.contains_key(name)));
    match node {
        NodeEnum::FuncCall(call) => {
            request.functions.extend(Some(function_name(call)).filter(|name| !facts.functions.contains_key(name)));
        }
        NodeEnum::TypeCast(cast) => {
            request.types.extend(cast.type_name.as_ref().map(type_name).filter(|name| !facts.types.contains_key(name)));
        }
        _ => {}
    }
}

/// The functions that a call may mean.
pub fn overloads<'a>(call: &FuncCall, facts: &'a Facts) -> impl Iterator<Item = &'a Function> + Clone + use<'a> {
    let count = call.args.len() + if call.agg_within_group { call.agg_order.len() } else { 0 };
    let all = facts.functions.get(&function_name(call)).map_or(&[][..], |all| all);
    let fits = move |function: &Function| function.takes(count);
    // `unnest(a, b)` is syntax, and fits no declaration.
    let none_fits = !all.iter().any(fits);
    all.iter().filter(move |function| none_fits || fits(function))
}

/// The name of a call that can only mean a built-in function.
pub fn builtin<'a>(call: &'a FuncCall, facts: &Facts) -> Option<&'a str> {
    let mut overloads = overloads(call, facts).peekable();
    let is_builtin = overloads.peek().is_some() && overloads.all(|function| function.builtin);
    strings(&call.funcname).pop().filter(|_| is_builtin)
}

/// Whether an operator on built-in operands is the built-in one.
pub fn is_standard(name: &Name, facts: &Facts) -> bool {
    facts.operators.get(name).is_some_and(|users| users.iter().all(|operator| !operator.shadows))
}

/// Whether an expression's operator is the built-in `=`, as that of `IN` is.
pub fn is_equality(expression: &AExpr, facts: &Facts) -> bool {
    let name = Name::from_parts(&strings(&expression.name));
    name.name == "=" && ["", "pg_catalog"].contains(&&*name.schema) && is_standard(&name, facts)
}

/// Each function that one node may run, with its name unless it stands behind an operator.
fn callees<'a>(node: &'a NodeEnum, facts: &'a Facts) -> Vec<(&'a str, &'a Function)> {
    if let NodeEnum::FuncCall(call) = node {
        let name = strings(&call.funcname).pop().unwrap_or_default();
        return overloads(call, facts).map(|function| (name, function)).collect();
    }
    let operators = operator_names(node).into_iter().filter_map(|name| facts.operators.get(&name));
    operators.flat_map(|functions| functions.iter()).map(|function| ("", function)).collect()
}

/// Of one node, without its operands.
pub fn traits(node: &NodeEnum, facts: &Facts) -> Traits {
    let mut own = Traits::default();
    match node {
        NodeEnum::TypeCast(cast) => {
            let name = cast.type_name.as_ref().map(type_name);
            let found = name.as_ref().and_then(|name| facts.types.get(name));
            own.needs_home =
                name.is_some_and(|name| HOME_TYPES.contains(&&*name.name)) || found.is_some_and(|it| it.temporary);
            own.prefers_home = found.is_some_and(|found| found.opaque);
        }
        // A call that no function has is a cast.
        NodeEnum::FuncCall(call) => own.needs_home = HOME_TYPES.contains(&&*function_name(call).name),
        NodeEnum::SqlvalueFunction(value) => own.needs_home = value.op() == SqlValueFunctionOp::SvfopCurrentSchema,
        NodeEnum::JsonArrayAgg(_) | NodeEnum::JsonObjectAgg(_) => own.aggregate = true,
        _ => {}
    }
    let is_windowed = matches!(node, NodeEnum::FuncCall(call) if call.over.is_some());
    callees(node, facts).into_iter().fold(own, |all, (name, function)| {
        all | Traits {
            volatile: function.volatile,
            aggregate: function.kind == FunctionKind::Aggregate && !is_windowed,
            returns_set: function.returns_set,
            needs_home: function.needs_home
                || TABLE_FUNCTIONS.contains(&name)
                || SHARD_FUNCTIONS.contains(&name)
                || is_home_only(name) && (function.builtin || name.contains("pg_")),
            prefers_home: !function.self_contained && function.delegation.is_none(),
        }
    })
}

pub fn traits_within(node: &NodeEnum, facts: &Facts) -> Traits {
    let mut all = Traits::default();
    tree::walk(node, &mut |node| {
        all = all | traits(node, facts);
        true
    });
    all
}

/// Adds what one node does besides giving a value.
pub fn add_effects(node: &NodeEnum, facts: &Facts, effects: &mut Effects) {
    if let Some(text) = tree::string_constant(node) {
        let is_relative =
            |word: &str| ["now", "today", "tomorrow", "yesterday"].iter().any(|it| word.eq_ignore_ascii_case(it));
        effects.parse_time_literals |= text.split(|letter: char| !letter.is_ascii_alphabetic()).any(is_relative);
    }
    effects.opaque |= matches!(node, NodeEnum::TypeCast(_)) && traits(node, facts).prefers_home;
    for (name, function) in callees(node, facts) {
        add_code(&function.code, effects);
        effects.changes_tables |= TABLE_FUNCTIONS.contains(&name);
        effects.administers |=
            effects.changes_tables || SHARD_FUNCTIONS.contains(&name) || function.code.changes_schema;
        if function.builtin && is_home_only(name) {
            effects.uses_sequences |= SEQUENCE_FUNCTIONS.contains(&name);
            effects.opaque |= function.volatile || name.contains("_to_xml") || name.starts_with("txid_");
            effects.opaque |= name == "pg_current_xact_id";
            effects.reloads_settings |= name == "pg_reload_conf";
            effects.code.reads_session |= name == "pg_backend_pid";
            effects.reads_activity |= ON_OTHER_SESSIONS.contains(&name);
        }
        if let (NodeEnum::FuncCall(call), "set_config") = (node, name) {
            add_setting(nodes(&call.args).next(), effects.settings.get_or_insert_default());
        }
    }
}

fn add_setting(name: Option<&NodeEnum>, changes: &mut SettingChanges) {
    match name {
        Some(NodeEnum::TypeCast(cast)) => add_setting(child(&cast.arg), changes),
        Some(NodeEnum::ParamRef(parameter)) => changes.parameters.push(parameter.number.max(1) as usize - 1),
        _ => add_setting_name(name.and_then(tree::string_constant), changes),
    }
}

fn add_setting_name(name: Option<&str>, changes: &mut SettingChanges) {
    match name {
        Some(name) if changes.names.iter().any(|known| known == name) => {}
        Some(name) => changes.names.push(name.to_owned()),
        None => changes.computed = true,
    }
}

pub fn add_code(code: &Code, effects: &mut Effects) {
    effects.opaque |= code.opaque || code.reads_clock;
    effects.code.reads_clock |= code.reads_clock;
    effects.code.draws |= code.draws;
    effects.code.notifies |= code.notifies;
    effects.code.changes_indexes |= code.changes_indexes;
    effects.code.changes_roles = effects.code.changes_roles.max(code.changes_roles);
    if let Some(needs) = &code.needs {
        effects.code.reads_session |= needs.session;
        effects.reads_activity |= needs.activity;
        needs.provisions.iter().for_each(|provision| effects.provide(provision.clone()));
    }
    // A plain sequence default counts only where the home group evaluates it.
    effects.uses_sequences |= code.opaque && code.uses_sequences;
    for name in &code.settings {
        add_setting_name(name.as_deref(), effects.settings.get_or_insert_default());
    }
}
