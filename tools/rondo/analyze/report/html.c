/* One page that needs nothing else. Names reach it only as JSON, and its scripts insert only text.
 */
#include "rondo/analyze/report/report.h"

#define EMBED(symbol, file)                                                                        \
    extern const char symbol[];                                                                    \
    __asm__(".pushsection .rodata\n" #symbol ":\n"                                                 \
            ".incbin \"" PAGE_FOLDER "/" file "\"\n"                                               \
            ".byte 0\n"                                                                            \
            ".popsection")

EMBED(page_markup, "page.html");
EMBED(page_style, "page.css");
EMBED(page_common, "common.js");
EMBED(page_charts, "charts.js");
EMBED(page_timeline, "timeline.js");

void write_html(FILE *file, struct analysis *analysis) {
    fprintf(file, "%s<style>\n%s</style>\n", page_markup, page_style);
    fputs("<script type=\"application/json\" id=\"report-data\">\n", file);
    write_json(file, analysis);
    fputs("</script>\n<script type=\"application/json\" id=\"timeline-data\">\n", file);
    write_timeline(file, analysis);
    fprintf(file, "</script>\n<script>\n\"use strict\";\n%s%s%s</script>\n</body>\n</html>\n",
            page_common, page_charts, page_timeline);
}
