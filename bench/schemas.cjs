// The Zod half of schemas.py. It prints each type's JSON schema, and then, for each line of [name, texts] that it
// reads, whether the type takes each text.
const { z: z4 } = require("zod/v4");
const { z: z3 } = require("zod/v3");
const { zodToJsonSchema } = require("zod-to-json-schema");
const { zodResponseFormat } = require("openai/helpers/zod");

function common(z) {
  const [s, n, b] = [z.string(), z.number(), z.boolean()];
  const cat = z.object({ kind: z.literal("cat"), lives: n.int() });
  const dog = z.object({ kind: z.literal("dog"), barks: b });
  const tree = z.object({ value: n, children: z.lazy(() => z.array(tree)) });
  const json = z.lazy(() => z.union([s, n, b, z.null(), z.array(json), z.record(s, json)]));
  return {
    string: s, number: n, boolean: b, null: z.null(), any: z.any(), unknown: z.unknown(),
    int: n.int(), "safe int": n.int().safe(), positive: n.positive(), negative: n.negative(),
    "nonnegative int": n.int().nonnegative(), range: n.min(-1.5).max(2.25), "open range": n.gt(0).lt(1),
    percent: n.int().min(0).max(100), "multiple of 5": n.int().multipleOf(5), cents: n.min(0).max(99).multipleOf(0.01),
    literal: z.literal("a"), "number literal": z.literal(4.5), enum: z.enum(["a", "b", "c"]),
    "native enum": z.nativeEnum({ A: 1, B: "b" }), "union of literals": z.union([z.literal(1), z.literal("x")]),
    nullable: s.nullable(), nullish: n.nullish(), optional: s.optional(), default: n.default(3),
    described: s.describe("A name"), readonly: z.array(n).readonly(), branded: s.brand("Id"), caught: n.catch(0),
    length: s.length(4), "min and max": s.min(2).max(6), regex: s.regex(/^[A-Z]{2}\d{3}$/),
    "word regex": s.regex(/^\w+\s\W\D\S$/), "loose regex": s.regex(/a.c/), "regex of a slash": s.regex(/^\/[^/]+\/?$/),
    "regex of dashes": s.regex(/^[\w-.]+@[\w-]+$/), "regex of anything": s.regex(/^a[^]b[\s\S]$/),
    "regex of braces": s.regex(/^{[a-z]+}$/), "regex of escapes": s.regex(/^[\u4e00-\u9fa5]\x41\u00e9$/),
    "named groups": s.regex(/^(?<y>\d{4})-(?<m>\d\d)$/), "word boundary": s.regex(/\bok\b/),
    password: s.min(8).max(12).regex(/^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!@#$%]).+$/),
    "not blank": s.regex(/^(?!\s*$).+/), "two regexes": s.regex(/[a-z]/).regex(/\d/),
    "starts and ends": s.startsWith("a.").endsWith("-z"), includes: s.includes("x+y"),
    email: s.email(), url: s.url(), uuid: s.uuid(), cuid: s.cuid(), cuid2: s.cuid2(), ulid: s.ulid(), nanoid: s.nanoid(),
    emoji: s.emoji(), base64: s.base64(), base64url: s.base64url(), jwt: s.jwt(),
    datetime: s.datetime(), "datetime with offset": s.datetime({ offset: true }), date: s.date(), time: s.time(),
    duration: s.duration(),
    array: z.array(n), "bounded array": z.array(s).min(1).max(3), "nonempty array": z.array(b).nonempty(),
    tuple: z.tuple([s, n]), "tuple with a rest": z.tuple([s]).rest(n), "empty tuple": z.tuple([]),
    record: z.record(s, n), "record by enum": z.record(z.enum(["a", "b"]), n),
    "record by regex": z.record(s.regex(/^[a-z]{2}$/), b), "record by short key": z.record(s.min(1).max(3), b),
    "record by uuid": z.record(s.uuid(), n), "record by email": z.record(s.email(), b),
    object: cat, strict: cat.strict(), passthrough: cat.passthrough(), catchall: cat.catchall(b), partial: cat.partial(),
    "empty object": z.object({}), reused: z.object({ a: cat, b: cat, c: z.array(cat) }),
    union: z.union([s, n, z.array(b)]), "union of objects": z.union([cat, dog]),
    "discriminated union": z.discriminatedUnion("kind", [cat, dog]),
    intersection: z.intersection(z.object({ a: s }), z.object({ b: n })), "intersection of strings": s.min(2).and(s.max(4)),
    "intersection with a union": z.object({ id: n }).and(z.union([cat, dog])),
    "never beside others": z.object({ a: b, b: z.never().optional() }), tree, json,
  };
}

const only3 = (z) => ({
  ip: z.string().ip(), ipv6: z.string().ip({ version: "v6" }), cidr: z.string().cidr({ version: "v4" }),
});

const only4 = (z) => ({
  int32: z.int32(), uint32: z.uint32(), float32: z.float32(), float64: z.float64(), guid: z.guid(), uuidv4: z.uuidv4(),
  uuidv7: z.uuidv7(), ipv4: z.ipv4(), ipv6: z.ipv6(), cidrv4: z.cidrv4(), cidrv6: z.cidrv6(), mac: z.mac(),
  e164: z.e164(), ksuid: z.ksuid(), xid: z.xid(), hex: z.hex(), sha256: z.hash("sha256"), hostname: z.hostname(),
  httpUrl: z.httpUrl(), lowercase: z.string().lowercase(), "html5 email": z.email({ pattern: z.regexes.html5Email }),
  "local datetime": z.iso.datetime({ local: true }), "time to the minute": z.iso.time({ precision: -1 }),
  "several literals": z.literal(["a", 2, null]), "template literal": z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  letters: z.string().regex(/^\p{L}+$/u), "partial record": z.partialRecord(z.enum(["a", "b"]), z.number()),
  "loose record": z.looseRecord(z.string().regex(/^x_/), z.number()), "record by int": z.record(z.int(), z.boolean()),
  "tuple with an optional": z.tuple([z.string(), z.number().optional()]), "z.json": z.json(),
  xor: z.xor([z.object({ a: z.string() }), z.object({ b: z.number() })]),
  "with metadata": z.string().meta({ id: "Name", title: "Name", examples: ["a"], deprecated: true }),
});

const byOpenai = (type) => zodResponseFormat(type, "answer").json_schema.schema;
const writers = [
  ["Zod 4", z4, only4, (type) => z4.toJSONSchema(type)],
  ["Zod 4, draft 7 of the input", z4, only4, (type) => z4.toJSONSchema(type, { target: "draft-7", io: "input" })],
  ["Zod 4, OpenAPI 3.0", z4, only4, (type) => z4.toJSONSchema(type, { target: "openapi-3.0" })],
  ["Zod 4, OpenAI's helper", z4, only4, byOpenai],
  ["Zod 3, zod-to-json-schema", z3, only3, (type) => zodToJsonSchema(type)],
  ["Zod 3, OpenAI's helper", z3, only3, byOpenai],
];

console.warn = () => {};
const cases = writers.flatMap(([writer, z, own, write]) =>
  Object.entries({ ...common(z), ...own(z) }).flatMap(([name, value]) => {
    const type = z.object({ value });
    try {
      return [{ writer, name, type, schema: write(type) }];
    } catch {
      return []; // the library itself writes no schema for it, so no server is asked
    }
  }),
);
console.log(JSON.stringify(cases.map(({ writer, name, schema }) => [writer, name, schema])));
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const [number, text] = JSON.parse(line);
  console.log(cases[number].type.safeParse(JSON.parse(text)).success);
});
