//! Reads the parser's tree.

use pg_query::protobuf::{self as pb, a_const::Val};
use pg_query::{Node, NodeEnum};
use serde_json::Value;

/// A field of the tree that holds nodes.
trait Holder {
    fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum));
}

impl Holder for Node {
    fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum)) {
        self.node.iter().for_each(visit);
    }
}

impl<T: Holder> Holder for Box<T> {
    fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum)) {
        T::each(self, visit);
    }
}

impl<T: Holder> Holder for Option<T> {
    fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum)) {
        self.iter().for_each(|inner| inner.each(visit));
    }
}

impl<T: Holder> Holder for Vec<T> {
    fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum)) {
        self.iter().for_each(|inner| inner.each(visit));
    }
}

macro_rules! holders {
    ($($name:ident: $($field:ident)*;)*) => {
        $(impl Holder for pb::$name {
            fn each<'a>(&'a self, visit: &mut dyn FnMut(&'a NodeEnum)) {
                $(self.$field.each(visit);)*
            }
        })*

        /// Visits the nodes directly below one of a query's. Names, which are nodes too, are left out.
        pub fn each_child<'a>(node: &'a NodeEnum, visit: &mut dyn FnMut(&'a NodeEnum)) {
            match node {
                $(NodeEnum::$name(inner) => inner.each(visit),)*
                _ => {}
            }
        }
    };
}

holders! {
    SelectStmt: with_clause distinct_clause target_list from_clause where_clause group_clause having_clause
        window_clause values_lists larg rarg sort_clause limit_offset limit_count locking_clause;
    InsertStmt: with_clause cols select_stmt on_conflict_clause returning_clause;
    UpdateStmt: with_clause target_list from_clause where_clause returning_clause;
    DeleteStmt: with_clause using_clause where_clause returning_clause;
    MergeStmt: with_clause source_relation join_condition merge_when_clauses returning_clause;
    MergeWhenClause: condition target_list values;
    ReturningClause: exprs;
    OnConflictClause: infer target_list where_clause;
    InferClause: index_elems where_clause;
    IndexElem: expr;
    WithClause: ctes;
    CommonTableExpr: ctequery;
    LockingClause: locked_rels;
    JoinExpr: larg rarg quals;
    RangeSubselect: subquery;
    RangeFunction: functions coldeflist;
    RangeTableSample: relation args repeatable;
    RangeTableFunc: namespaces rowexpr docexpr columns;
    RangeTableFuncCol: type_name colexpr coldefexpr;
    ColumnDef: type_name;
    TypeName: typmods;
    List: items;
    ResTarget: indirection val;
    MultiAssignRef: source;
    SortBy: node;
    WindowDef: partition_clause order_clause start_offset end_offset;
    GroupingSet: content;
    GroupingFunc: args;
    AExpr: lexpr rexpr;
    BoolExpr: args;
    FuncCall: args agg_order agg_filter over;
    NamedArgExpr: arg;
    TypeCast: arg type_name;
    CollateClause: arg;
    SubLink: testexpr subselect;
    CaseExpr: arg args defresult;
    CaseWhen: expr result;
    CoalesceExpr: args;
    MinMaxExpr: args;
    NullTest: arg;
    BooleanTest: arg;
    RowExpr: args;
    AArrayExpr: elements;
    AIndirection: arg indirection;
    AIndices: lidx uidx;
    XmlExpr: named_args args;
    XmlSerialize: expr type_name;
    JsonOutput: type_name;
    JsonValueExpr: raw_expr;
    JsonArgument: val;
    JsonBehavior: expr;
    JsonKeyValue: key value;
    JsonIsPredicate: expr;
    JsonFuncExpr: context_item pathspec passing output on_empty on_error;
    JsonParseExpr: expr output;
    JsonScalarExpr: expr output;
    JsonSerializeExpr: expr output;
    JsonObjectConstructor: exprs output;
    JsonArrayConstructor: exprs output;
    JsonArrayQueryConstructor: query output;
    JsonAggConstructor: output agg_filter agg_order over;
    JsonObjectAgg: arg constructor;
    JsonArrayAgg: arg constructor;
    JsonTablePathSpec: string;
    JsonTable: context_item pathspec passing columns on_error;
    JsonTableColumn: type_name pathspec columns on_empty on_error;
}

/// Visits a node and then, if `visit` says so, those below it.
pub fn walk<'a>(node: &'a NodeEnum, visit: &mut dyn FnMut(&'a NodeEnum) -> bool) {
    if visit(node) {
        each_child(node, &mut |child| walk(child, visit));
    }
}

/// Whether the node or any below it passes the test.
pub fn contains(node: &NodeEnum, test: impl Fn(&NodeEnum) -> bool) -> bool {
    let mut found = false;
    walk(node, &mut |node| {
        found = found || test(node);
        !found
    });
    found
}

pub fn nodes(list: &[Node]) -> impl DoubleEndedIterator<Item = &NodeEnum> + Clone {
    list.iter().filter_map(|node| node.node.as_ref())
}

pub fn child(field: &Option<Box<Node>>) -> Option<&NodeEnum> {
    field.as_ref()?.node.as_ref()
}

/// The items of a select list, a column list or a `SET` list.
pub fn targets(list: &[Node]) -> impl Iterator<Item = &pb::ResTarget> + Clone {
    nodes(list).filter_map(|node| if let NodeEnum::ResTarget(target) = node { Some(&**target) } else { None })
}

/// The rows of `VALUES`.
pub fn rows(select: &pb::SelectStmt) -> impl Iterator<Item = &[Node]> + Clone {
    nodes(&select.values_lists).filter_map(|row| if let NodeEnum::List(row) = row { Some(&*row.items) } else { None })
}

/// The parts of a name, without any `*` or subscript.
pub fn strings(list: &[Node]) -> Vec<&str> {
    nodes(list).filter_map(|node| if let NodeEnum::String(part) = node { Some(&*part.sval) } else { None }).collect()
}

pub fn constant(node: &NodeEnum) -> Option<&Val> {
    if let NodeEnum::AConst(constant) = node { constant.val.as_ref() } else { None }
}

pub fn string_constant(node: &NodeEnum) -> Option<&str> {
    if let Val::Sval(text) = constant(node)? { Some(&text.sval) } else { None }
}

pub fn is_null(node: &NodeEnum) -> bool {
    matches!(node, NodeEnum::AConst(constant) if constant.isnull)
}

/// The source of an `INSERT`, if it is a bare `VALUES` list, whose items are each cast to their column.
pub fn inserted_values(insert: &pb::InsertStmt) -> Option<&pb::SelectStmt> {
    let NodeEnum::SelectStmt(select) = child(&insert.select_stmt)? else { return None };
    let is_bare = select.sort_clause.is_empty()
        && select.limit_count.is_none()
        && select.limit_offset.is_none()
        && select.locking_clause.is_empty()
        && select.with_clause.is_none();
    (is_bare && !select.values_lists.is_empty()).then_some(select)
}

/// Where a node says it is. An operator's location is that of its symbol.
pub fn location(node: &NodeEnum) -> Option<i32> {
    macro_rules! located {
        ($($name:ident)*) => {
            match node {
                $(NodeEnum::$name(inner) => inner.location,)*
                _ => -1,
            }
        };
    }
    let location = located!(
        AConst ColumnRef ParamRef AExpr BoolExpr FuncCall TypeCast CollateClause SubLink CaseExpr CaseWhen CoalesceExpr
        MinMaxExpr NullTest BooleanTest RowExpr AArrayExpr SqlvalueFunction GroupingFunc GroupingSet SetToDefault
        XmlExpr XmlSerialize ResTarget RangeVar CommonTableExpr JsonFuncExpr JsonParseExpr JsonScalarExpr
        JsonSerializeExpr JsonObjectConstructor JsonArrayConstructor JsonArrayQueryConstructor JsonIsPredicate
    );
    (location >= 0).then_some(location)
}

/// The first and the last location in a subtree.
pub fn extent(node: &NodeEnum) -> Option<(i32, i32)> {
    let mut extent: Option<(i32, i32)> = None;
    walk(node, &mut |node| {
        // In `date '2024-01-01'` the type comes first.
        let type_name = if let NodeEnum::TypeCast(cast) = node { cast.type_name.as_ref() } else { None };
        for at in location(node).into_iter().chain(type_name.map(|name| name.location).filter(|&at| at >= 0)) {
            extent = Some(extent.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
        }
        true
    });
    extent
}

/// A subtree without its locations, for comparing.
pub fn outline(node: &NodeEnum) -> Value {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, _| !["location", "list_start", "list_end"].iter().any(|end| name.ends_with(end)));
                fields.values_mut().for_each(strip);
            }
            Value::Array(items) => items.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(node).unwrap_or_default();
    strip(&mut value);
    value
}

/// The expression that an item of `SET` assigns. None for a column of a subquery.
pub fn assigned(target: &pb::ResTarget) -> Option<&NodeEnum> {
    match child(&target.val)? {
        NodeEnum::MultiAssignRef(multiple) => match child(&multiple.source)? {
            NodeEnum::RowExpr(row) if row.args.len() == multiple.ncolumns as usize => {
                nodes(&row.args).nth(multiple.colno as usize - 1)
            }
            _ => None,
        },
        value => Some(value),
    }
}
